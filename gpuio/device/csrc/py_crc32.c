/* Python bindings of CRC-32, and the launches of its kernel. _gpu.pyi documents them. */
#include "py_crc32.h"

#include <sys/param.h>

#include "driver.h"
#include "host_crc32.h"
#include "py_driver.h"
#include "threads.h"

enum {
    WARP_PIECE_BYTES = 32 << 10,
    /* A launch then takes about 0.2 ms, which is as long as it can hold up any other kernel. */
    LAUNCH_PIECES = 8192,
    POLL_NS = 20000,
};

/* The pinned memory of one launch. Only the host uses `owners`: the index of the caller's piece
 * from which each of `pieces` was cut. */
typedef struct {
    Crc32Piece pieces[LAUNCH_PIECES];
    uint32_t terms[LAUNCH_PIECES], owners[LAUNCH_PIECES];
} LaunchTable;

typedef struct {
    CUfunction kernel;
    CUstream stream;
    LaunchTable *table;
    CUdeviceptr table_on_gpu;
} Launcher;

/* Waits for what is on a stream now, but not for what other threads add to it. It polls, because
 * the driver's own wait would occupy a core. Returns 0 or a fatal result. */
static int wait_for_stream(CUstream stream) {
    CUevent event;
    int status = cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (!status) {
        if (!(status = cu.EventRecord(event, stream)))
            while ((status = cu.EventQuery(event)) == CUDA_ERROR_NOT_READY) sleep_ns(POLL_NS);
        cu.EventDestroy(event);
    }
    /* A call that fails says nothing about the kernel, which may still be running. */
    return !status || driver_is_fatal(status) ? status : driver_drain(&cu, stream);
}

/* Runs the kernel on the table's first pieces, and adds their terms to those of their owners. */
static int run_launch(const Launcher *launcher, size_t count, uint32_t *terms) {
    Crc32Task task = {launcher->table_on_gpu + offsetof(LaunchTable, pieces),
                      launcher->table_on_gpu + offsetof(LaunchTable, terms), count};
    const unsigned blocks = howmany(count * CRC32_LANES, CRC32_THREADS);
    int status = cu.LaunchKernel(launcher->kernel, blocks, 1, 1, CRC32_THREADS, 1, 1, 0,
                                 launcher->stream, &(void *){&task}, NULL);
    if (status || (status = wait_for_stream(launcher->stream))) return status;
    const LaunchTable *table = launcher->table;
    for (size_t i = 0; i < count; i++) terms[table->owners[i]] ^= table->terms[i];
    return 0;
}

static int terms_on_gpu(const Launcher *launcher, const Crc32Piece *pieces, size_t count,
                        uint32_t *terms) {
    LaunchTable *table = launcher->table;
    size_t filled = 0;
    for (size_t i = 0; i < count; i++) {
        terms[i] = 0;
        for (uint64_t done = 0, nbytes; done < pieces[i].nbytes; done += nbytes) {
            const uint64_t left = pieces[i].nbytes - done;
            nbytes = MIN(left, WARP_PIECE_BYTES);
            table->owners[filled] = i;
            table->pieces[filled++] = (Crc32Piece){pieces[i].address + done, nbytes,
                                                   pieces[i].following_bytes + left - nbytes};
            if (filled < LAUNCH_PIECES) continue;
            int status = run_launch(launcher, filled, terms);
            if (status) return status;
            filled = 0;
        }
    }
    return filled ? run_launch(launcher, filled, terms) : 0;
}

static PyObject *crc32_on_gpu(PyObject *Py_UNUSED(module), PyObject *args) {
    int device, status;
    unsigned long long kernel, stream, table, table_on_gpu;
    const Crc32Piece *pieces;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "i(KKKK)y#", &device, &kernel, &stream, &table, &table_on_gpu,
                          &pieces, &nbytes) ||
        !require_driver(device))
        return NULL;
    const Launcher launcher = {(CUfunction)kernel, (CUstream)stream, (void *)table, table_on_gpu};
    const size_t count = nbytes / sizeof *pieces;
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * sizeof(uint32_t));
    if (!result) return NULL;
    uint32_t *terms = (uint32_t *)PyBytes_AsString(result);
    ON_DEVICE(device, terms_on_gpu(&launcher, pieces, count, terms));
    return result_or_raise(status, result);
}

static PyObject *crc32_on_host(PyObject *Py_UNUSED(module), PyObject *args) {
    const Crc32Piece *pieces;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "y#", &pieces, &nbytes)) return NULL;
    const size_t count = nbytes / sizeof *pieces;
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * sizeof(uint32_t));
    if (!result) return NULL;
    uint32_t *terms = (uint32_t *)PyBytes_AsString(result);
    WITHOUT_GIL(for (size_t i = 0; i < count; i++) terms[i] = host_crc32_term(pieces[i]));
    return result;
}

static PyMethodDef functions[] = {
    METHOD("crc32_on_gpu", crc32_on_gpu, METH_VARARGS),
    METHOD("crc32_on_host", crc32_on_host, METH_VARARGS),
    {0},
};

bool add_crc32(PyObject *module) {
    return !PyModule_AddFunctions(module, functions) &&
           !PyModule_AddIntConstant(module, "CRC32_TABLE_BYTES", sizeof(LaunchTable));
}
