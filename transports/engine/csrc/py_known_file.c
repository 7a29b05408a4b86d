/* The Python type `KnownFile`, and reads of such files on the caller's own thread.
 *
 * A read is checked afterwards. If the file's name still has the known revision, then nobody has
 * written to it, cut it short or replaced it, and the bytes are right. Nothing is mapped, so a
 * truncation only makes a read short. */
#include "py_objects.h"

#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/uio.h>

enum {
    /* A read within both of these limits takes a millisecond at most, and keeps the GIL. */
    QUICK_RUNS = 256,
    QUICK_BYTES = 1 << 20,
    /* The process keeps one file open for so many descriptors that it may have, up to a limit. */
    DESCRIPTORS_PER_KEPT_FILE = 32,
    MAX_KEPT_FILES = 512,
    OPEN_FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY,
};

typedef struct {
    int64_t device, inode, size, mtime_ns, ctime_ns;
} FileRevision;

typedef struct {
    PyObject_HEAD
    char *path;
    FileRevision revision;
    int64_t data_offset;
    int cache_kind;
    bool is_local;
    bool has_tried_to_keep;
    int fd; /* Once this is not -1, it stays open until the object is freed. */
} KnownFile;

/* A run of bytes in a file. It holds a reference, so that it can be read without the GIL. */
typedef struct {
    KnownFile *file;
    int fd;
    int64_t offset;
} KnownRun;

static PyTypeObject *known_file_type;
static size_t kept_files; /* The GIL guards this. */

static bool has_revision(const KnownFile *file, const struct stat *now) {
    FileRevision found = {now->st_dev, now->st_ino, now->st_size,
                          now->st_mtim.tv_sec * UINT64_C(1000000000) + now->st_mtim.tv_nsec,
                          now->st_ctim.tv_sec * UINT64_C(1000000000) + now->st_ctim.tv_nsec};
    return !memcmp(&found, &file->revision, sizeof found);
}

static bool is_open_on(const KnownFile *file, int fd) {
    struct stat now;
    return !fstat(fd, &now) && has_revision(file, &now);
}

static bool is_name_unchanged(const KnownFile *file) {
    struct stat now;
    if (file->is_local) return !stat(file->path, &now) && has_revision(file, &now);
    /* NFS answers stat from its attribute cache, and goes to the server only at an open. */
    int fd = open(file->path, OPEN_FLAGS);
    bool is_same = fd >= 0 && is_open_on(file, fd);
    if (fd >= 0) close(fd);
    return is_same;
}

/* Keep the file open if the process can spare a descriptor. That saves a third of a small read. */
static void try_to_keep(KnownFile *file) {
    struct rlimit limit;
    file->has_tried_to_keep = true;
    if (getrlimit(RLIMIT_NOFILE, &limit) ||
        kept_files >= MIN(limit.rlim_cur / DESCRIPTORS_PER_KEPT_FILE, MAX_KEPT_FILES))
        return;
    int fd = open(file->path, OPEN_FLAGS);
    if (fd > STDERR_FILENO && is_open_on(file, fd)) {
        file->fd = fd;
        kept_files++;
    } else if (fd >= 0) {
        close(fd);
    }
}

/* Read runs of one file, one after another in memory, and check the file. */
static bool read_from_one(const KnownRun *runs, size_t count, char *memory, size_t run_bytes) {
    const KnownFile *file = runs->file;
    int fd = runs->fd >= 0 ? runs->fd : open(file->path, OPEN_FLAGS);
    if (fd < 0) return false;
    int flags = file->cache_kind == ORDINARY_CACHE ? RWF_NOWAIT : 0;
    bool ok = true;
    for (size_t start = 0, end; ok && start < count; start = end) {
        for (end = start + 1; end < count; end++)
            if (runs[end].offset != runs[end - 1].offset + (int64_t)run_bytes) break;
        struct iovec part = {memory + start * run_bytes, (end - start) * run_bytes};
        ok = preadv2(fd, &part, 1, runs[start].offset, flags) == (ssize_t)part.iov_len;
    }
    if (runs->fd >= 0) return ok && is_name_unchanged(file);
    ok = ok && is_open_on(file, fd);
    close(fd);
    return ok;
}

static bool read_runs(const KnownRun *runs, size_t count, char *memory, size_t run_bytes) {
    for (size_t start = 0, end; start < count; start = end) {
        for (end = start + 1; end < count && runs[end].file == runs[start].file;) end++;
        if (!read_from_one(runs + start, end - start, memory + start * run_bytes, run_bytes))
            return false;
    }
    return true;
}

/* Find the local file that holds a whole run. `starts` has one more member than `files`. */
static bool find_run(PyObject *files, const int64_t *starts, size_t file_count, int64_t offset,
                     int64_t run_bytes, KnownRun *run) {
    size_t low = 0, high = file_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (starts[middle] <= offset) low = middle;
        else high = middle;
    }
    if (offset < starts[low] || run_bytes > starts[low + 1] - offset) return false;
    PyObject *found = PyList_GetItem(files, low);
    KnownFile *file = (KnownFile *)found;
    if (Py_TYPE(found) != known_file_type || !file->is_local) return false;
    if (!file->has_tried_to_keep) try_to_keep(file);
    *run = (KnownRun){(KnownFile *)Py_NewRef(found), file->fd,
                      file->data_offset + offset - starts[low]};
    return true;
}

static bool read_offsets(PyObject *files, const int64_t *starts, size_t file_count,
                         const int64_t *offsets, size_t count, const Py_buffer *out) {
    KnownRun only, *runs = count == 1 ? &only : calloc(count, sizeof *runs);
    if (!runs) return false;
    size_t found = 0, run_bytes = out->len / count;
    bool is_quick = count <= QUICK_RUNS && out->len <= QUICK_BYTES;
    for (; found < count; found++) {
        if (!find_run(files, starts, file_count, offsets[found], run_bytes, &runs[found])) break;
        /* Overlayfs refuses RWF_NOWAIT, so a read of it may wait for the disk. */
        is_quick &= runs[found].file->cache_kind != OVERLAY_CACHE;
    }
    bool ok = found == count;
    if (ok && is_quick) ok = read_runs(runs, count, out->buf, run_bytes);
    else if (ok) WITHOUT_GIL(ok = read_runs(runs, count, out->buf, run_bytes));
    while (found) Py_DECREF(runs[--found].file);
    if (runs != &only) free(runs);
    return ok;
}

static PyObject *read_known(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    enum { FILES, STARTS, OFFSETS, OUT, COUNT };
    if (given != COUNT || !PyList_Check(args[FILES]) || !PyBytes_Check(args[STARTS]))
        return PyErr_Format(PyExc_TypeError, "give a list, bytes, offsets and a buffer");
    size_t file_count = PyList_Size(args[FILES]);
    if (!file_count || (size_t)PyBytes_Size(args[STARTS]) != (file_count + 1) * sizeof(int64_t))
        return PyErr_Format(PyExc_ValueError, "there must be one more start than files");

    int64_t only = 0;
    const int64_t *offsets = &only;
    size_t count = 1;
    if (PyBytes_Check(args[OFFSETS])) {
        offsets = (const int64_t *)PyBytes_AsString(args[OFFSETS]);
        count = PyBytes_Size(args[OFFSETS]) / sizeof(int64_t);
    } else if ((only = PyLong_AsLongLong(args[OFFSETS])) == -1 && PyErr_Occurred()) {
        return NULL;
    }
    Py_buffer out;
    if (PyObject_GetBuffer(args[OUT], &out, PyBUF_WRITABLE)) return NULL;
    const int64_t *starts = (const int64_t *)PyBytes_AsString(args[STARTS]);
    bool ok = count && out.len && !(out.len % count) &&
              read_offsets(args[FILES], starts, file_count, offsets, count, &out);
    PyBuffer_Release(&out);
    return PyBool_FromLong(ok);
}

static PyObject *are_unchanged(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *files;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &files)) return NULL;
    size_t count = PyTuple_Size(files);
    KnownFile **known = calloc(count + 1, sizeof *known);
    if (!known) return PyErr_NoMemory();
    PyObject *result = PyBytes_FromStringAndSize(NULL, count);
    if (result) {
        char *flags = PyBytes_AsString(result);
        for (size_t i = 0; i < count; i++) {
            PyObject *file = PyTuple_GetItem(files, i);
            if (Py_TYPE(file) == known_file_type) known[i] = (KnownFile *)file;
        }
        Py_BEGIN_ALLOW_THREADS;
        for (size_t i = 0; i < count; i++) flags[i] = known[i] && is_name_unchanged(known[i]);
        Py_END_ALLOW_THREADS;
    }
    free(known);
    return result;
}

static PyObject *know_file(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    unsigned long long device_number, inode, size, mtime_ns, ctime_ns, data_offset;
    int cache_kind, is_local;
    if (!PyArg_ParseTuple(args, "yKKKKKKip", &path, &device_number, &inode, &size, &mtime_ns,
                          &ctime_ns, &data_offset, &cache_kind, &is_local))
        return NULL;
    KnownFile *self = (KnownFile *)PyType_GenericAlloc(known_file_type, 0);
    if (!self) return NULL;
    self->fd = -1;
    self->revision = (FileRevision){device_number, inode, size, mtime_ns, ctime_ns};
    self->data_offset = data_offset;
    self->cache_kind = cache_kind;
    self->is_local = is_local;
    if ((self->path = strdup(path))) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void KnownFile_dealloc(KnownFile *self) {
    if (self->fd >= 0) {
        close(self->fd);
        kept_files--;
    }
    free(self->path);
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyType_Slot known_file_slots[] = {{Py_tp_dealloc, KnownFile_dealloc}, {0}};

static PyMethodDef functions[] = {
    METHOD("know_file", know_file, METH_VARARGS),
    METHOD("read_known", read_known, METH_FASTCALL),
    METHOD("are_unchanged", are_unchanged, METH_VARARGS),
    {0},
};

bool add_known_file_type(PyObject *module) {
    known_file_type = add_type(module, MODULE ".KnownFile", sizeof(KnownFile), known_file_slots);
    return known_file_type && !PyModule_AddFunctions(module, functions);
}
