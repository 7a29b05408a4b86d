/* The class LineCache, which runs the tasks of line_cache.h on the host or on a GPU. _gpu.pyi
 * documents it. */
#include "py_line_cache.h"

#include "py_driver.h"
#include "driver.h"
#include "isolated_pieces.h"

enum {
    MAX_BLOCKS = 1 << 20,
    TABLE_BYTES = MAX_TABLE_PIECES * 3 * sizeof(int64_t),
    /* A GPU's scratch memory holds a task's pieces, then its runs, then its miss flags. */
    SCRATCH_BYTES = 2 * TABLE_BYTES + MAX_TABLE_PIECES,
    FRAME_COST = LINE_BYTES + sizeof(Tag) + sizeof(uint32_t),
    PREFETCH_DISTANCE = 8, /* The host prefetches a piece's set this many pieces ahead. */
};

typedef struct {
    PyObject_HEAD
    int device;
    CUstream stream;
    CUfunction kernel;
    uint64_t scratch;
    bool miss_flag_is_clear; /* The GPU's missing[0] is known to be 0, so it need not be reset. */
    /* Every task starts as a copy of this one, which describes the cache's memory. */
    CacheTask task_template;
} LineCacheObject;

static void run_items(const CacheTask *task) {
    for (int64_t item = 0; item < task->items; item++) {
        if (task->kind == FETCH && item + PREFETCH_DISTANCE < task->items) {
            int64_t key =
                task->base + table_at(task->pieces, 0, item + PREFETCH_DISTANCE) / LINE_BYTES;
            __builtin_prefetch(set_at(task, key % task->sets));
        }
        run_item(task, item, (ThreadGroup){0, 1});
    }
}

static void run_on_host(CacheTask task) {
    run_items(&task);
    if (task.kind == CLAIM) task.kind = FILL, run_items(&task);
}

static int launch(LineCacheObject *self, CacheTask *task) {
    int64_t per_block = TASK_THREADS / threads_per_item(task->kind);
    int64_t blocks = (task->items + per_block - 1) / per_block;
    void *arguments[] = {task};
    return cu.LaunchKernel(self->kernel, blocks < MAX_BLOCKS ? blocks : MAX_BLOCKS, 1, 1,
                           TASK_THREADS, 1, 1, 0, self->stream, arguments, NULL);
}

/* Copies a table to the GPU, and points `table` at the copy. */
static int upload(LineCacheObject *self, Table *table, uint64_t to) {
    void *from = (void *)table->address;
    table->address = to;
    size_t bytes = table->count * 3 * sizeof(int64_t);
    return bytes ? cu.MemcpyHtoDAsync(to, from, bytes, self->stream) : 0;
}

static int start_on_gpu(LineCacheObject *self, CacheTask task) {
    void *missing = (void *)task.missing;
    task.missing = self->scratch + 2 * TABLE_BYTES;
    int status = upload(self, &task.pieces, self->scratch);
    if (!status) status = upload(self, &task.runs, self->scratch + TABLE_BYTES);
    if (!status && task.kind == FETCH_ROWS && !self->miss_flag_is_clear)
        status = cu.MemcpyHtoDAsync(task.missing, missing, 1, self->stream);
    if (!status) status = launch(self, &task);
    if (!status && task.kind == CLAIM) task.kind = FILL, status = launch(self, &task);
    return status;
}

/* Waits for what start_on_gpu has queued, even if that failed part of the way with `status`. It
 * also copies the miss flags back to the host. */
static int finish_on_gpu(LineCacheObject *self, CacheTask task, int status) {
    void *missing = (void *)task.missing;
    if (!status && missing)
        status = cu.MemcpyDtoHAsync(missing, self->scratch + 2 * TABLE_BYTES,
                                    task.kind == FETCH ? task.items : 1, self->stream);
    int drain_status = driver_drain(&cu, self->stream);
    if (missing) self->miss_flag_is_clear = !status && !drain_status && !*(char *)missing;
    return status ? status : drain_status;
}

static int run_on_gpu(LineCacheObject *self, CacheTask task) {
    return finish_on_gpu(self, task, start_on_gpu(self, task));
}

/* Runs a task, and calls a Python function while its kernel runs. `*result` receives the function's
 * result, or NULL. */
static int run_on_gpu_and_call(LineCacheObject *self, CacheTask task, PyObject *function,
                               PyObject **result) {
    int status = start_on_gpu(self, task);
    if (!status) {
        PyGILState_STATE state = PyGILState_Ensure();
        *result = PyObject_CallNoArgs(function);
        PyGILState_Release(state);
    }
    return finish_on_gpu(self, task, status);
}

/* Runs a task to its end, without the GIL. A CLAIM is always followed by a FILL, so that no tag is
 * left without its data. */
static int run(LineCacheObject *self, CacheTask task) {
    int status = 0;
    if (!task.items) return 0;
    if (self->device >= 0) ON_DEVICE(self->device, run_on_gpu(self, task));
    else WITHOUT_GIL(run_on_host(task));
    return status;
}

/* This is a converter for PyArg_ParseTuple. The table points into the array, which the Python
 * caller keeps alive for the length of the call. */
static int as_table(PyObject *array, void *out) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)) return 0;
    bool is_valid =
        view.ndim == 2 && view.shape[0] == 3 && view.itemsize == 8 && view.len <= TABLE_BYTES;
    if (is_valid) *(Table *)out = (Table){(uint64_t)view.buf, view.shape[1]};
    else PyErr_SetString(PyExc_ValueError, "a table is 3 rows of at most MAX_TABLE_PIECES int64");
    PyBuffer_Release(&view);
    return is_valid;
}

static int64_t lines_in(Table runs) {
    return runs.count ? table_at(runs, 2, runs.count - 1) / LINE_BYTES : 0;
}

/* Declares `task`, and parses the method's arguments into it. */
#define TASK(task_kind, ...)                                                                      \
    CacheTask task = self->task_template;                                                         \
    task.kind = task_kind;                                                                        \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL

static PyObject *fetch_rows(LineCacheObject *self, PyObject *args) {
    char missing = 0;
    PyObject *check = Py_None, *result = NULL;
    TASK(FETCH_ROWS, "LKILLLKI|O", &task.base, &task.ids, &task.width, &task.items, &task.limit,
         &task.row_bytes, &task.out, &task.tick, &check);
    task.items *= lines_per_row(task.row_bytes);
    task.missing = (uint64_t)&missing;
    int status = 0;
    if (check == Py_None) {
        status = run(self, task);
        return result_or_raise(status, PyBool_FromLong(!missing));
    }
    if (self->device < 0 || !task.items)
        return PyErr_Format(PyExc_ValueError, "a check needs a GPU and at least one row");
    ON_DEVICE(self->device, run_on_gpu_and_call(self, task, check, &result));
    if (PyErr_Occurred()) return NULL;
    bool check_passed = result == Py_True;
    Py_XDECREF(result);
    return result_or_raise(status, PyBool_FromLong(check_passed && !missing));
}

static PyObject *fetch(LineCacheObject *self, PyObject *args) {
    TASK(FETCH, "LO&II", &task.base, as_table, &task.pieces, &task.tick, &task.recent);
    PyObject *missing = PyBytes_FromStringAndSize(NULL, task.items = task.pieces.count);
    if (!missing) return NULL;
    task.missing = (uint64_t)PyBytes_AsString(missing);
    return result_or_raise(run(self, task), missing);
}

static PyObject *deliver(LineCacheObject *self, PyObject *args) {
    TASK(DELIVER, "O&O&", as_table, &task.runs, as_table, &task.pieces);
    task.items = task.pieces.count;
    return result_or_raise(run(self, task), NONE);
}

static PyObject *admit(LineCacheObject *self, PyObject *args) {
    int were_read;
    TASK(CLAIM, "LO&IIp", &task.base, as_table, &task.runs, &task.tick, &task.recent, &were_read);
    task.items = lines_in(task.runs), task.state = were_read ? READ_ONCE : UNREAD;
    return result_or_raise(run(self, task), NONE);
}

static PyObject *forget(LineCacheObject *self, PyObject *args) {
    TASK(FORGET, "LO&", &task.base, as_table, &task.runs);
    task.items = lines_in(task.runs);
    return result_or_raise(run(self, task), NONE);
}

static PyObject *sweep(LineCacheObject *self, PyObject *args) {
    TASK(SWEEP, "LL", &task.base, &task.limit);
    task.items = task.sets * WAYS;
    return result_or_raise(run(self, task), NONE);
}

static PyObject *lend(LineCacheObject *self, PyObject *args) {
    TASK(VACATE, "I", &task.lent);
    task.items = task.lent & ~self->task_template.lent ? task.sets * WAYS : 0;
    self->task_template.lent = task.lent;
    return result_or_raise(run(self, task), NONE);
}

static PyObject *swap(LineCacheObject *self, PyObject *args) {
    TASK(SWAP, "KLI", &task.out, &task.items, &task.width);
    return result_or_raise(run(self, task), NONE);
}

static PyObject *py_split_isolated(PyObject *Py_UNUSED(module), PyObject *args) {
    Table pieces, out;
    int64_t gap_bytes, isolated;
    if (!PyArg_ParseTuple(args, "O&LO&", as_table, &pieces, &gap_bytes, as_table, &out))
        return NULL;
    if (out.count != pieces.count)
        return PyErr_Format(PyExc_ValueError, "the tables differ in size");
    isolated = split_isolated(pieces, gap_bytes, (int64_t *)out.address);
    return isolated < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(isolated);
}

/* Finds the kernel and creates the cache's stream. The module is loaded once for each GPU, or twice
 * if two threads race, and is never unloaded. */
static int prepare_gpu(LineCacheObject *self, const char *ptx) {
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

static PyObject *LineCache_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int device, status = 0;
    const char *ptx;
    uint64_t scratch;
    CacheTask task = {.kind = CLEAR};
    if (!PyArg_ParseTuple(args, "iKLKy", &device, &task.frames, &task.sets, &scratch, &ptx) ||
        (device >= 0 && !require_driver(device)))
        return NULL;
    task.items = task.sets * WAYS;
    task.tags = task.frames + task.items * LINE_BYTES;
    task.ghosts = task.tags + task.items * sizeof(Tag);

    LineCacheObject *self = (LineCacheObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->device = device, self->scratch = scratch, self->task_template = task;
    if (device >= 0) ON_DEVICE(device, prepare_gpu(self, ptx));
    if (device >= 0 && !status) status = run(self, task);
    return result_or_raise(status, (PyObject *)self);
}

static void LineCache_dealloc(LineCacheObject *self) {
    if (self->stream && !driver_lost_to_fork) cu.StreamDestroy(self->stream);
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
    {Py_tp_new, LineCache_new}, {Py_tp_dealloc, LineCache_dealloc}, {Py_tp_methods, methods}, {0},
};

static PyMethodDef functions[] = {METHOD("split_isolated", py_split_isolated, METH_VARARGS), {0}};

bool add_line_cache(PyObject *module) {
#define ADD(name) !PyModule_AddIntMacro(module, name)
    return add_type(module, "gpuio.device._gpu.LineCache", sizeof(LineCacheObject), slots) &&
           !PyModule_AddFunctions(module, functions) && ADD(LINE_BYTES) &&
           ADD(MAX_PIECE_BYTES) && ADD(WAYS) && ADD(KEY_BITS) && ADD(MAX_TABLE_PIECES) &&
           ADD(SCRATCH_BYTES) && ADD(FRAME_COST);
}
