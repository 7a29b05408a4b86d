/* The Python type `KnownFile`, and reads of such files on the caller's own thread.
 *
 * A read is checked afterwards. If the file's name still has the known revision, then nobody has
 * written to it, cut it short or replaced it, and the bytes are right. No mapping is read, so a
 * truncation only makes a read short.
 *
 * No name is looked up with the GIL held, because a name may have come to lead to a hung mount. */
#include "py_objects.h"

#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>

enum {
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
    char *real_path; /* This has no symlinks. It is NULL if it is the same as `path`. */
    FileRevision revision;
    int64_t data_offset;
    bool is_local;
    bool has_tried_to_keep;
    File kept;      /* Once this is open, it stays so until the object is freed. */
    unsigned forks; /* This is `fork_count` when the descriptor was last known to be ours. */
} KnownFile;

/* A run of bytes in a file. It holds a reference, so that it can be read without the GIL. */
typedef struct {
    KnownFile *file;
    bool is_kept;
    int64_t offset;
} KnownRun;

static PyTypeObject *known_file_type;
static size_t kept_files; /* The GIL guards this. */
static unsigned fork_count;

static void count_fork(void) { fork_count++; }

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

static bool leads_to(const KnownFile *file, const char *path) {
    struct stat now;
    if (file->is_local) return !stat(path, &now) && has_revision(file, &now);
    /* NFS answers stat from its attribute cache, and goes to the server only at an open. */
    int fd = open(path, OPEN_FLAGS);
    bool is_same = fd >= 0 && is_open_on(file, fd);
    if (fd >= 0) close(fd);
    return is_same;
}

/* Open the file, unless its name leads to another revision by now. */
static bool open_known(const KnownFile *file, File *opened) {
    *opened = CLOSED_FILE;
    opened->cache_kind = file->kept.cache_kind;
    opened->fd = open(file->path, OPEN_FLAGS);
    if (opened->fd >= 0 && !fstat(opened->fd, &opened->stat) && has_revision(file, &opened->stat))
        return true;
    file_close(opened);
    return false;
}

/* Keep the file open if the process can spare a descriptor. That saves a third of a small read. */
static void try_to_keep(KnownFile *file) {
    struct rlimit limit;
    file->has_tried_to_keep = true;
    if (getrlimit(RLIMIT_NOFILE, &limit) ||
        kept_files >= MIN(limit.rlim_cur / DESCRIPTORS_PER_KEPT_FILE, MAX_KEPT_FILES))
        return;
    File opened;
    kept_files++;
    WITHOUT_GIL(if (open_known(file, &opened) && opened.fd <= STDERR_FILENO) file_close(&opened));
    if (opened.fd < 0) {
        kept_files--;
        return;
    }
    file->kept.fd = opened.fd;
    file->kept.stat = opened.stat;
    file->forks = fork_count;
}

/* A forked child may have closed what it inherited, and given the number to another file. */
static void check_descriptor(KnownFile *file) {
    if (file->kept.fd < 0 || file->forks == fork_count) return;
    file->forks = fork_count;
    if (is_open_on(file, file->kept.fd)) return;
    file->kept.fd = -1;
    kept_files--;
}

/* Read runs of one file, one after another in memory, and check the file. */
static bool read_from_one(const KnownRun *runs, size_t count, char *memory, size_t run_bytes) {
    KnownFile *file = runs->file;
    File opened, *from = runs->is_kept ? &file->kept : &opened;
    if (!runs->is_kept && !open_known(file, &opened)) return false;
    bool ok = true;
    for (size_t start = 0, end; ok && start < count; start = end) {
        for (end = start + 1; end < count; end++)
            if (runs[end].offset != runs[end - 1].offset + (int64_t)run_bytes) break;
        ssize_t bytes = (end - start) * run_bytes;
        ok = bytes ==
             file_read_without_waiting(from, memory + start * run_bytes, bytes, runs[start].offset);
    }
    if (runs->is_kept) return ok && leads_to(file, file->path);
    ok = ok && is_open_on(file, opened.fd);
    file_close(&opened);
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
    Py_INCREF(found);
    if (!file->has_tried_to_keep) try_to_keep(file);
    check_descriptor(file);
    *run = (KnownRun){file, file->kept.fd >= 0, file->data_offset + offset - starts[low]};
    return true;
}

static bool read_offsets(PyObject *files, const int64_t *starts, size_t file_count,
                         const int64_t *offsets, size_t count, const Py_buffer *out) {
    KnownRun only, *runs = count == 1 ? &only : calloc(count, sizeof *runs);
    if (!runs) return false;
    size_t found = 0, run_bytes = out->len / count;
    while (found < count &&
           find_run(files, starts, file_count, offsets[found], run_bytes, &runs[found]))
        found++;
    bool ok = found == count;
    if (ok) WITHOUT_GIL(ok = read_runs(runs, count, out->buf, run_bytes));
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

/* A set reads by the real path. A renamed folder can give that to another file than the name. */
static bool is_unchanged(const KnownFile *file) {
    return leads_to(file, file->path) && (!file->real_path || leads_to(file, file->real_path));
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
        for (size_t i = 0; i < count; i++) flags[i] = known[i] && is_unchanged(known[i]);
        Py_END_ALLOW_THREADS;
    }
    free(known);
    return result;
}

static PyObject *know_file(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path, *real_path;
    unsigned long long device_number, inode, size, mtime_ns, ctime_ns, data_offset;
    int cache_kind, is_local;
    if (!PyArg_ParseTuple(args, "yyKKKKKKip", &path, &real_path, &device_number, &inode, &size,
                          &mtime_ns, &ctime_ns, &data_offset, &cache_kind, &is_local))
        return NULL;
    KnownFile *self = (KnownFile *)PyType_GenericAlloc(known_file_type, 0);
    if (!self) return NULL;
    self->kept = CLOSED_FILE;
    self->kept.cache_kind = cache_kind;
    self->revision = (FileRevision){device_number, inode, size, mtime_ns, ctime_ns};
    self->data_offset = data_offset;
    self->is_local = is_local;
    if ((self->path = strdup(path)) &&
        (!strcmp(path, real_path) || (self->real_path = strdup(real_path))))
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void KnownFile_dealloc(KnownFile *self) {
    check_descriptor(self);
    if (self->kept.fd >= 0) {
        kept_files--;
        /* The last close of a file that was removed frees its blocks, which can take long. */
        WITHOUT_GIL(file_close(&self->kept));
    }
    cache_probe_unmap(&self->kept.probe);
    free(self->path);
    free(self->real_path);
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
    pthread_atfork(NULL, NULL, count_fork);
    known_file_type = add_type(module, MODULE ".KnownFile", sizeof(KnownFile), known_file_slots);
    return known_file_type && !PyModule_AddFunctions(module, functions);
}
