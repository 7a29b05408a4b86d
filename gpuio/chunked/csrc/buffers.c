/* Host memory that is used again as soon as it is dropped.
 *
 * The C library gives large blocks back to the kernel, so each new one would cost a fault for every
 * page, and the threads would queue for the process's lock on its mappings. The GIL guards a pool.
 */
#include "chunked.h"

#include <string.h>
#include <structmember.h>
#include <sys/mman.h>

enum {
    MAX_IDLE_BLOCKS = 256,
    /* A smaller block is left to malloc. A mapped one is aligned to a page, for direct IO. */
    MIN_MAPPED_BYTES = 64 << 10,
    MIN_HUGE_PAGE_BYTES = 4 << 20,
};

typedef struct {
    char *address;
    Py_ssize_t nbytes;
    bool is_mapped; /* Otherwise it is from malloc, and is never kept for reuse. */
} Block;

typedef struct {
    PyObject_HEAD
    Py_ssize_t max_idle_bytes, idle_bytes;
    Py_ssize_t max_mappings, mapping_count;
    int idle_count;
    Block idle[MAX_IDLE_BLOCKS]; /* The oldest is first. */
} BufferPool;

PyTypeObject *host_buffer_type;

/* Return a new block, whose address is NULL if there is no memory. */
static Block allocate(BufferPool *pool, Py_ssize_t nbytes) {
    if (nbytes < MIN_MAPPED_BYTES || pool->mapping_count >= pool->max_mappings)
        return (Block){malloc(nbytes ? nbytes : 1), nbytes, false};
    char *address = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) return (Block){0};
    if (nbytes >= MIN_HUGE_PAGE_BYTES) madvise(address, nbytes, MADV_HUGEPAGE);
    pool->mapping_count++;
    return (Block){address, nbytes, true};
}

static void unmap(BufferPool *pool, Block block) {
    pool->mapping_count--;
    munmap(block.address, block.nbytes);
}

static Block remove_idle(BufferPool *pool, int place) {
    Block block = pool->idle[place];
    pool->idle_bytes -= block.nbytes;
    pool->idle_count--;
    memmove(pool->idle + place, pool->idle + place + 1, (pool->idle_count - place) * sizeof block);
    return block;
}

static void free_oldest(BufferPool *pool) {
    unmap(pool, remove_idle(pool, 0));
}

static void give_back(BufferPool *pool, Block block) {
    if (!block.is_mapped) {
        free(block.address);
    } else if (block.nbytes > pool->max_idle_bytes) {
        unmap(pool, block);
    } else {
        while (pool->idle_count == MAX_IDLE_BLOCKS ||
               pool->idle_bytes > pool->max_idle_bytes - block.nbytes)
            free_oldest(pool);
        pool->idle[pool->idle_count++] = block;
        pool->idle_bytes += block.nbytes;
    }
}

static int BufferPool_init(BufferPool *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    return PyArg_ParseTuple(args, "nn", &self->max_idle_bytes, &self->max_mappings) ? 0 : -1;
}

static PyObject *BufferPool_take(BufferPool *self, PyObject *argument) {
    Py_ssize_t nbytes = PyLong_AsSsize_t(argument);
    if (nbytes < 0) return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    int place = nbytes < MIN_MAPPED_BYTES ? -1 : self->idle_count - 1;
    while (place >= 0 && self->idle[place].nbytes != nbytes) place--;
    Block block = place >= 0 ? remove_idle(self, place) : allocate(self, nbytes);
    if (!block.address) return PyErr_NoMemory();
    HostBuffer *buffer = PyObject_New(HostBuffer, host_buffer_type);
    if (!buffer) {
        give_back(self, block);
        return NULL;
    }
    buffer->pool = Py_NewRef((PyObject *)self);
    buffer->address = block.address;
    buffer->nbytes = nbytes;
    buffer->is_mapped = block.is_mapped;
    return (PyObject *)buffer;
}

static PyObject *BufferPool_close(BufferPool *self, PyObject *Py_UNUSED(args)) {
    self->max_idle_bytes = 0;
    while (self->idle_count) {
        Block block = remove_idle(self, self->idle_count - 1);
        self->mapping_count--;
        WITHOUT_GIL(munmap(block.address, block.nbytes));
    }
    Py_RETURN_NONE;
}

static void BufferPool_dealloc(BufferPool *self) {
    while (self->idle_count) free_oldest(self);
    free_object(self);
}

static int HostBuffer_getbuffer(HostBuffer *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->address, self->nbytes, 0, flags);
}

static void HostBuffer_dealloc(HostBuffer *self) {
    give_back((BufferPool *)self->pool, (Block){self->address, self->nbytes, self->is_mapped});
    Py_DECREF(self->pool);
    free_object(self);
}

static PyMethodDef pool_methods[] = {
    METHOD("take", BufferPool_take, METH_O),
    METHOD("close", BufferPool_close, METH_NOARGS),
    {0},
};
static PyMemberDef pool_members[] = {
    {"idle_bytes", T_PYSSIZET, offsetof(BufferPool, idle_bytes), READONLY, NULL},
    {"mapping_count", T_PYSSIZET, offsetof(BufferPool, mapping_count), READONLY, NULL},
    {0},
};
static PyType_Slot pool_slots[] = {
    {Py_tp_init, BufferPool_init},
    {Py_tp_dealloc, BufferPool_dealloc},
    {Py_tp_methods, pool_methods},
    {Py_tp_members, pool_members},
    {0},
};
static PyMemberDef buffer_members[] = {
    {"address", T_ULONG, offsetof(HostBuffer, address), READONLY, NULL},
    {"nbytes", T_PYSSIZET, offsetof(HostBuffer, nbytes), READONLY, NULL},
    {0},
};
static PyType_Slot buffer_slots[] = {
    {Py_tp_dealloc, HostBuffer_dealloc},
    {Py_tp_members, buffer_members},
    {Py_bf_getbuffer, HostBuffer_getbuffer},
    {0},
};
static PyType_Spec buffer_spec = {
    MODULE ".HostBuffer", sizeof(HostBuffer), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, buffer_slots,
};

bool add_buffers(PyObject *module) {
    host_buffer_type = (PyTypeObject *)PyType_FromSpec(&buffer_spec);
    return host_buffer_type && PyModule_AddType(module, host_buffer_type) == 0 &&
           add_type(module, MODULE ".BufferPool", sizeof(BufferPool), pool_slots);
}
