/* Runs the tasks of lines.h, here or on a GPU, for Python. _cuda.pyi documents the class. */
#include "cache.h"

#include "calls.h"
#include "driver.h"
#include "pieces.h"

enum {
    MAX_BLOCKS = 1 << 20,
    TABLE_BYTES = MAX_PIECES * 3 * sizeof(int64_t),
    SCRATCH_BYTES = 2 * TABLE_BYTES + MAX_PIECES,
    FRAME_COST = LINE_BYTES + sizeof(Tag) + sizeof(uint32_t),
    FORESIGHT = 8, /* how many pieces ahead the host asks for a set */
};

typedef struct {
    PyObject_HEAD
    int device;
    CUstream stream;
    CUfunction kernel;
    uint64_t scratch;
    bool is_unflagged; /* the GPU's missing[0] is known to be 0 */
    Task blank;
} Lines;

static void perform_all(const Task *task) {
    for (int64_t item = 0; item < task->items; item++) {
        if (task->verb == FETCH && item + FORESIGHT < task->items) {
            int64_t key = task->base + cell(task->pieces, 0, item + FORESIGHT) / LINE_BYTES;
            __builtin_prefetch(set_at(task, key % task->sets));
        }
        perform(task, item, (Lanes){0, 1});
    }
}

static void run_here(Task task) {
    perform_all(&task);
    if (task.verb == CLAIM) task.verb = FILL, perform_all(&task);
}

static int launch(Lines *self, Task *task) {
    int64_t per_block = TASK_THREADS / lanes_of(task->verb);
    int64_t blocks = (task->items + per_block - 1) / per_block;
    void *arguments[] = {task};
    return cu.LaunchKernel(self->kernel, blocks < MAX_BLOCKS ? blocks : MAX_BLOCKS, 1, 1,
                           TASK_THREADS, 1, 1, 0, self->stream, arguments, NULL);
}

static int upload(Lines *self, Table *table, uint64_t to) {
    void *from = (void *)table->address;
    table->address = to;
    size_t bytes = table->count * 3 * sizeof(int64_t);
    return bytes ? cu.MemcpyHtoDAsync(to, from, bytes, self->stream) : 0;
}

static int start_on_gpu(Lines *self, Task task) {
    void *missing = (void *)task.missing;
    task.missing = self->scratch + 2 * TABLE_BYTES;
    int status = upload(self, &task.pieces, self->scratch);
    if (!status) status = upload(self, &task.runs, self->scratch + TABLE_BYTES);
    if (!status && task.verb == FETCH_ROWS && !self->is_unflagged)
        status = cu.MemcpyHtoDAsync(task.missing, missing, 1, self->stream);
    if (!status) status = launch(self, &task);
    if (!status && task.verb == CLAIM) task.verb = FILL, status = launch(self, &task);
    return status;
}

/* Waits for what start_on_gpu has queued, even if that failed part of the way with `status`. */
static int finish_on_gpu(Lines *self, Task task, int status) {
    void *missing = (void *)task.missing;
    if (!status && missing)
        status = cu.MemcpyDtoHAsync(missing, self->scratch + 2 * TABLE_BYTES,
                                    task.verb == FETCH ? task.items : 1, self->stream);
    int ended = driver_drain(&cu, self->stream);
    if (missing) self->is_unflagged = !status && !ended && !*(char *)missing;
    return status ? status : ended;
}

static int run_on_gpu(Lines *self, Task task) {
    return finish_on_gpu(self, task, start_on_gpu(self, task));
}

/* Calls a Python function while the kernel runs. Its result, or NULL, is left in `answer`. */
static int run_on_gpu_and_call(Lines *self, Task task, PyObject *function, PyObject **answer) {
    int status = start_on_gpu(self, task);
    if (!status) {
        PyGILState_STATE state = PyGILState_Ensure();
        *answer = PyObject_CallNoArgs(function);
        PyGILState_Release(state);
    }
    return finish_on_gpu(self, task, status);
}

/* A claim is followed by its fill, so that no tag is ever left without its bytes. */
static int run(Lines *self, Task task) {
    int status = 0;
    if (!task.items) return 0;
    if (self->device >= 0) ON_DEVICE(self->device, run_on_gpu(self, task));
    else WITHOUT_GIL(run_here(task));
    return status;
}

/* The caller holds the array for the length of the call. */
static int as_table(PyObject *array, void *out) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)) return 0;
    bool fits = view.ndim == 2 && view.shape[0] == 3 && view.itemsize == 8 && view.len <= TABLE_BYTES;
    if (fits) *(Table *)out = (Table){(uint64_t)view.buf, view.shape[1]};
    else PyErr_SetString(PyExc_ValueError, "a table is 3 rows of at most MAX_PIECES int64");
    PyBuffer_Release(&view);
    return fits;
}

static int64_t lines_in(Table runs) {
    return runs.count ? cell(runs, 2, runs.count - 1) / LINE_BYTES : 0;
}

#define TASK(its_verb, ...)                                                                       \
    Task task = self->blank;                                                                      \
    task.verb = its_verb;                                                                         \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL

static PyObject *fetch_rows(Lines *self, PyObject *args) {
    char missing = 0;
    PyObject *check = Py_None, *answer = NULL;
    TASK(FETCH_ROWS, "LKILLLKI|O", &task.base, &task.ids, &task.width, &task.items, &task.limit,
         &task.row_bytes, &task.out, &task.tick, &check);
    task.items *= lines_per_row(task.row_bytes);
    task.missing = (uint64_t)&missing;
    int status = 0;
    if (check == Py_None) {
        status = run(self, task);
        return unless(status, PyBool_FromLong(!missing));
    }
    if (self->device < 0 || !task.items)
        return PyErr_Format(PyExc_ValueError, "a check needs a GPU and at least one row");
    ON_DEVICE(self->device, run_on_gpu_and_call(self, task, check, &answer));
    if (PyErr_Occurred()) return NULL;
    bool has_passed = answer == Py_True;
    Py_XDECREF(answer);
    return unless(status, PyBool_FromLong(has_passed && !missing));
}

static PyObject *fetch(Lines *self, PyObject *args) {
    TASK(FETCH, "LO&II", &task.base, as_table, &task.pieces, &task.tick, &task.recent);
    PyObject *missing = PyBytes_FromStringAndSize(NULL, task.items = task.pieces.count);
    if (!missing) return NULL;
    task.missing = (uint64_t)PyBytes_AsString(missing);
    return unless(run(self, task), missing);
}

static PyObject *deliver(Lines *self, PyObject *args) {
    TASK(DELIVER, "O&O&", as_table, &task.runs, as_table, &task.pieces);
    task.items = task.pieces.count;
    return unless(run(self, task), NONE);
}

static PyObject *admit(Lines *self, PyObject *args) {
    int were_read;
    TASK(CLAIM, "LO&IIp", &task.base, as_table, &task.runs, &task.tick, &task.recent, &were_read);
    task.items = lines_in(task.runs), task.state = were_read ? READ_ONCE : UNREAD;
    return unless(run(self, task), NONE);
}

static PyObject *forget(Lines *self, PyObject *args) {
    TASK(FORGET, "LO&", &task.base, as_table, &task.runs);
    task.items = lines_in(task.runs);
    return unless(run(self, task), NONE);
}

static PyObject *sweep(Lines *self, PyObject *args) {
    TASK(SWEEP, "LL", &task.base, &task.limit);
    task.items = task.sets * WAYS;
    return unless(run(self, task), NONE);
}

static PyObject *lend(Lines *self, PyObject *args) {
    TASK(VACATE, "I", &task.lent);
    task.items = task.lent & ~self->blank.lent ? task.sets * WAYS : 0;
    self->blank.lent = task.lent;
    return unless(run(self, task), NONE);
}

static PyObject *swap(Lines *self, PyObject *args) {
    TASK(SWAP, "KLI", &task.out, &task.items, &task.width);
    return unless(run(self, task), NONE);
}

static PyObject *set_apart_pieces(PyObject *Py_UNUSED(module), PyObject *args) {
    Table pieces, out;
    int64_t gap_bytes, alone;
    if (!PyArg_ParseTuple(args, "O&LO&", as_table, &pieces, &gap_bytes, as_table, &out)) return NULL;
    if (out.count != pieces.count) return PyErr_Format(PyExc_ValueError, "the tables differ in size");
    alone = set_apart(pieces, gap_bytes, (int64_t *)out.address);
    return alone < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(alone);
}

/* A module is loaded once for each GPU, or twice if two threads race, and is never unloaded. */
static int prepare_gpu(Lines *self, const char *ptx) {
    static _Atomic(CUfunction) kernels[MAX_DEVICES];
    if (self->device >= FIRST_AMD) return CUDA_ERROR_INVALID_DEVICE | FROM_HIP;
    int least, greatest, status = cu.CtxGetStreamPriorityRange(&least, &greatest);
    if (!status && !(self->kernel = kernels[self->device])) {
        CUmodule module;
        if (!(status = cu.ModuleLoadData(&module, ptx)))
            status = cu.ModuleGetFunction(&self->kernel, module, "gpuio_cache");
        kernels[self->device] = self->kernel;
    }
    return status ? status
                  : cu.StreamCreateWithPriority(&self->stream, CU_STREAM_NON_BLOCKING, greatest);
}

static PyObject *lines_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int device, status = 0;
    const char *ptx;
    uint64_t scratch;
    Task task = {.verb = CLEAR};
    if (!PyArg_ParseTuple(args, "iKLKy", &device, &task.frames, &task.sets, &scratch, &ptx) ||
        (device >= 0 && !need_driver(device)))
        return NULL;
    task.items = task.sets * WAYS;
    task.tags = task.frames + task.items * LINE_BYTES;
    task.ghosts = task.tags + task.items * sizeof(Tag);

    Lines *self = (Lines *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->device = device, self->scratch = scratch, self->blank = task;
    if (device >= 0) ON_DEVICE(device, prepare_gpu(self, ptx));
    if (device >= 0 && !status) status = run(self, task);
    return unless(status, (PyObject *)self);
}

static void lines_free(Lines *self) {
    if (self->stream && !driver_is_lost) cu.StreamDestroy(self->stream);
    free_object(self);
}

static PyMethodDef methods[] = {
    METHOD("fetch_rows", fetch_rows, METH_VARARGS),
    METHOD("fetch", fetch, METH_VARARGS),
    METHOD("deliver", deliver, METH_VARARGS),
    METHOD("admit", admit, METH_VARARGS),
    METHOD("forget", forget, METH_VARARGS),
    METHOD("sweep", sweep, METH_VARARGS),
    METHOD("lend", lend, METH_VARARGS),
    METHOD("swap", swap, METH_VARARGS),
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, lines_new}, {Py_tp_dealloc, lines_free}, {Py_tp_methods, methods}, {0},
};

static PyMethodDef functions[] = {METHOD("set_apart", set_apart_pieces, METH_VARARGS), {0}};

bool add_cache(PyObject *module) {
#define ADD(name) !PyModule_AddIntMacro(module, name)
    return add_type(module, "gpuio.device._gpu.Lines", sizeof(Lines), slots) &&
           !PyModule_AddFunctions(module, functions) && ADD(LINE_BYTES) &&
           ADD(PIECE_BYTES) && ADD(WAYS) && ADD(KEY_BITS) && ADD(MAX_PIECES) &&
           ADD(SCRATCH_BYTES) && ADD(FRAME_COST);
}
