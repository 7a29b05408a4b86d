/* Finds a file by its name, so that other threads can read what the page cache has of it.
 *
 * No descriptor is kept. Each read opens the name again, and checks the file afterwards. */
#include "py_objects.h"

#include <string.h>
#include <sys/sysmacros.h>

#include "cached_file.h"

typedef struct {
    CachedFile interface;
    struct statx status;
    uint64_t device;
    uint8_t cache_kind;
    char path[];
} FoundFile;

static bool is_same_time(struct timespec now, struct statx_timestamp then) {
    return now.tv_sec == then.tv_sec && now.tv_nsec == then.tv_nsec;
}

static bool has_status(int fd, const struct statx *status) {
    struct stat now;
    return !fstat(fd, &now) && now.st_ino == status->stx_ino &&
           (uint64_t)now.st_size == status->stx_size &&
           is_same_time(now.st_mtim, status->stx_mtime) &&
           is_same_time(now.st_ctim, status->stx_ctime);
}

static bool read_found(const CachedFile *self, void *memory, size_t nbytes, uint64_t offset) {
    const FoundFile *found = (const FoundFile *)self;
    File file = CLOSED_FILE;
    if (!file_open_cached(&file, found->path, false, false, &found->device, &found->cache_kind, 1))
        return false;
    bool ok = file_read_cached(&file, memory, nbytes, offset) && has_status(file.fd, &found->status);
    file_close(&file);
    return ok;
}

static void free_found(PyObject *capsule) {
    free(PyCapsule_GetPointer(capsule, CACHED_FILE_CAPSULE));
}

static PyObject *find_cached(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path, *devices, *kinds;
    Py_ssize_t device_bytes, count;
    if (!PyArg_ParseTuple(args, "yy#y#", &path, &devices, &device_bytes, &kinds, &count))
        return NULL;
    FoundFile *found = malloc(sizeof *found + strlen(path) + 1);
    if (!found) return PyErr_NoMemory();
    const struct statx *status = &found->status;
    if (!file_find_cached(path, &found->status, &found->cache_kind, (const uint64_t *)devices,
                          (const uint8_t *)kinds,
                          MIN((size_t)count, device_bytes / sizeof(uint64_t)))) {
        free(found);
        Py_RETURN_NONE;
    }
    found->interface.read = read_found;
    found->device = makedev(status->stx_dev_major, status->stx_dev_minor);
    strcpy(found->path, path);
    PyObject *capsule = PyCapsule_New(found, CACHED_FILE_CAPSULE, free_found);
    if (!capsule) {
        free(found);
        return NULL;
    }
    return Py_BuildValue("NKKKLILII", capsule, found->device, status->stx_ino, status->stx_size,
                         status->stx_mtime.tv_sec, status->stx_mtime.tv_nsec,
                         status->stx_ctime.tv_sec, status->stx_ctime.tv_nsec, status->stx_nlink);
}

static PyMethodDef functions[] = {METHOD("find_cached", find_cached, METH_VARARGS), {0}};

bool add_cached_file_functions(PyObject *module) {
    return !PyModule_AddFunctions(module, functions);
}
