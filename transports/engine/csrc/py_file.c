/* The Python type `NativeFile`, and the functions that open one. */
#include "py_objects.h"

#include <fcntl.h>
#include <string.h>
#include <structmember.h>

#include "file_set.h"

PyTypeObject *file_type;

static FileObject *new_file(void) {
    FileObject *self = (FileObject *)PyType_GenericAlloc(file_type, 0);
    if (self) self->file = CLOSED_FILE;
    return self;
}

static PyObject *open_file(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    int flags, mode, direct, status;
    if (!PyArg_ParseTuple(args, "yiip", &path, &flags, &mode, &direct)) return NULL;
    FileObject *self = new_file();
    if (!self) return NULL;
    WITHOUT_GIL(status = file_open(&self->file, path, flags, mode, direct));
    if (!status) return (PyObject *)self;
    Py_DECREF(self);
    return raise_errno(status);
}

static PyObject *open_cached(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path, *devices, *kinds;
    Py_ssize_t device_bytes, count;
    int direct, plain;
    if (!PyArg_ParseTuple(args, "yppy#y#", &path, &direct, &plain, &devices, &device_bytes, &kinds,
                          &count))
        return NULL;
    FileObject *self = new_file();
    if (!self || file_open_cached(&self->file, path, direct, plain, (const uint64_t *)devices,
                                  (const uint8_t *)kinds,
                                  MIN((size_t)count, device_bytes / sizeof(uint64_t))))
        return (PyObject *)self;
    Py_DECREF(self);
    Py_RETURN_NONE;
}

static PyObject *open_set(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *paths, *sizes;
    Py_ssize_t path_bytes, size_bytes;
    int window_bits, mode, local;
    if (!PyArg_ParseTuple(args, "y#y#iip", &paths, &path_bytes, &sizes, &size_bytes, &window_bits,
                          &mode, &local))
        return NULL;
    size_t count = 0;
    for (const char *path = paths; path < paths + path_bytes; path += strlen(path) + 1) count++;
    if (count != size_bytes / sizeof(int64_t))
        return PyErr_Format(PyExc_ValueError, "a set needs one size for each of its paths");
    FileObject *self = new_file();
    if (!self) return NULL;
    self->keepalive = Py_NewRef(args);
    self->file.local = local;
    self->file.set = file_set_new(paths, (const int64_t *)sizes, count, window_bits, mode);
    if (self->file.set) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static PyObject *open_striped(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *files;
    int bytes;
    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &files, &bytes)) return NULL;
    Stripes stripes = {.bytes = bytes, .file_count = PyTuple_Size(files)};
    bool is_valid = bytes > 0 && bytes % BLOCK_BYTES == 0 && stripes.file_count &&
                    stripes.file_count <= MAX_STRIPED_FILES;
    bool local = true;
    for (size_t i = 0; is_valid && i < stripes.file_count; i++) {
        PyObject *item = PyTuple_GetItem(files, i);
        if (!Py_IS_TYPE(item, file_type)) return PyErr_Format(PyExc_TypeError, "expected files");
        File *file = stripes.files[i] = &((FileObject *)item)->file;
        is_valid = file->fd >= 0;
        if (is_direct(file) != is_direct(stripes.files[0]))
            return raise_errno(file->direct_errno ?: stripes.files[0]->direct_errno ?: EINVAL);
        local &= file->local;
    }
    if (!is_valid) return raise_errno(EINVAL);
    FileObject *self = new_file();
    if (!self) return NULL;
    self->keepalive = Py_NewRef(files);
    self->file.local = local;
    if ((self->file.stripes = malloc(sizeof stripes))) {
        *self->file.stripes = stripes;
        return (PyObject *)self;
    }
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static PyObject *open_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long base, size;
    int access, maps_a_file = false;
    if (!PyArg_ParseTuple(args, "KKi|p", &base, &size, &access, &maps_a_file)) return NULL;
    FileObject *self = new_file();
    if (!self) return NULL;
    self->file.access = access;
    self->file.maps_a_file = maps_a_file;
    self->file.base = base;
    self->file.size = size;
    self->file.local = true;
    return (PyObject *)self;
}

static PyObject *open_remote(PyObject *Py_UNUSED(module), PyObject *args) {
    ConnPoolObject *conns;
    unsigned long long handle;
    char *name;
    Py_ssize_t name_bytes;
    if (!PyArg_ParseTuple(args, "O!Ky#", conn_pool_type, &conns, &handle, &name, &name_bytes))
        return NULL;
    FileObject *self = new_file();
    if (!self) return NULL;
    self->keepalive = Py_NewRef(args);
    self->file.name = (struct iovec){name, name_bytes};
    self->file.conns = &conns->conns;
    self->file.handle = handle;
    return (PyObject *)self;
}

static PyObject *open_drive(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    Drive drive;
    unsigned long long size, identity;
    int local;
    if (!PyArg_ParseTuple(args, "OiIKIIKp", &capsule, &drive.fd, &drive.nsid, &size,
                          &drive.sector_bytes, &drive.command_bytes, &identity, &local))
        return NULL;
    drive.identity = identity;
    if (capsule == Py_None) drive.driver = drive.nsid ? &passthrough_driver : &block_driver;
    else drive.driver = PyCapsule_GetPointer(capsule, DRIVER_CAPSULE);
    FileObject *self = drive.driver ? new_file() : NULL;
    if (!self) return NULL;
    self->keepalive = Py_NewRef(capsule);
    self->file.drive = drive;
    self->file.size = size;
    self->file.local = local;
    return (PyObject *)self;
}

static PyObject *move_memory(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long to, from, bytes;
    if (!PyArg_ParseTuple(args, "KKK", &to, &from, &bytes)) return NULL;
    memmove((void *)to, (void *)from, bytes);
    Py_RETURN_NONE;
}

static PyObject *copy_memory_by_kernel(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long to, from, bytes;
    if (!PyArg_ParseTuple(args, "KKK", &to, &from, &bytes)) return NULL;
    int status = 0;
    for (uint64_t at = 0; at < bytes && !status; at += MAX_CHUNK_BYTES) {
        size_t step = MIN(bytes - at, MAX_CHUNK_BYTES);
        struct iovec target = {(void *)(to + at), step}, origin = {(void *)(from + at), step};
        WITHOUT_GIL(status = copy_by_kernel(&target, 1, origin, false));
    }
    if (status) return raise_errno(status);
    Py_RETURN_NONE;
}

static PyObject *inode_of(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    struct stat found;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    return PyLong_FromUnsignedLongLong(lstat(path, &found) ? 0 : found.st_ino);
}

static PyObject *is_plain(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    return PyArg_ParseTuple(args, "y", &path) ? PyBool_FromLong(path_is_plain(path)) : NULL;
}

static PyObject *local_file_system_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyFrozenSet_New(NULL);
    for (const LocalFileSystem *known = local_file_systems; names && known->name; known++) {
        PyObject *name = PyUnicode_FromString(known->name);
        if (!name || PySet_Add(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static void File_dealloc(FileObject *self) {
    file_close(&self->file);
    Py_XDECREF(self->keepalive);
    free_object(self);
}

static PyObject *File_close(FileObject *self, PyObject *Py_UNUSED(args)) {
    int status;
    WITHOUT_GIL(status = file_close(&self->file));
    return status ? raise_errno(status) : Py_NewRef(Py_None);
}

static PyObject *File_close_if_quick(FileObject *self, PyObject *Py_UNUSED(args)) {
    FileSet *set = self->file.set;
    if (set) return PyBool_FromLong(!set->open_count && !file_close(&self->file));
    /* The last close of a deleted file frees its blocks, which can block. */
    struct stat now;
    bool quick = !fstat(self->file.fd, &now) && now.st_nlink > 0;
    if (quick) file_close_descriptors(&self->file);
    return PyBool_FromLong(quick);
}

static PyObject *File_link(FileObject *self, PyObject *args) {
    const char *path;
    int status;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    WITHOUT_GIL(status = file_link(&self->file, path));
    return status ? raise_errno(status) : Py_NewRef(Py_None);
}

static PyObject *File_finished_members(FileObject *self, PyObject *Py_UNUSED(args)) {
    FileSet *set = self->file.set;
    if (!set) return raise_errno(EBADF);
    PyObject *flags = PyBytes_FromStringAndSize(NULL, set->count);
    char *flag = flags ? PyBytes_AsString(flags) : NULL;
    for (size_t i = 0; flag && i < set->count; i++)
        flag[i] = set->members[i].state == MEMBER_FINISHED;
    return flags;
}

static PyObject *File_member_inodes(FileObject *self, PyObject *Py_UNUSED(args)) {
    FileSet *set = self->file.set;
    if (!set) return raise_errno(EBADF);
    PyObject *packed = PyBytes_FromStringAndSize(NULL, set->count * 2 * sizeof(uint64_t));
    uint64_t *pair = packed ? (uint64_t *)PyBytes_AsString(packed) : NULL;
    for (size_t i = 0; pair && i < set->count; i++, pair += 2) {
        pair[0] = set->members[i].device;
        pair[1] = set->members[i].inode;
    }
    return packed;
}

static PyObject *File_stat(FileObject *self, PyObject *Py_UNUSED(args)) {
    struct stat now;
    if (fstat(self->file.fd, &now)) return raise_errno(errno);
    return Py_BuildValue("LLl", (long long)now.st_size, (long long)now.st_mtim.tv_sec,
                         now.st_mtim.tv_nsec);
}

static PyObject *File_end_after_read(FileObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLongLong(file_end_after_read(&self->file));
}

static PyObject *File_take_mapping(FileObject *self, PyObject *args) {
    FileObject *other;
    if (!PyArg_ParseTuple(args, "O!", file_type, &other)) return NULL;
    return PyBool_FromLong(file_take_mapping(&self->file, &other->file));
}

static PyObject *File_read_cached(FileObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { ADDRESS, BYTES, OFFSET, COUNT };
    uint64_t values[COUNT];
    if (!parse_integers(args, count, COUNT, COUNT, values)) return NULL;
    return PyBool_FromLong(
        file_read_cached(&self->file, (void *)values[ADDRESS], values[BYTES], values[OFFSET]));
}

static PyObject *File_is_cached(FileObject *self, PyObject *args) {
    unsigned long long offset, bytes;
    bool cached;
    if (!PyArg_ParseTuple(args, "KK", &offset, &bytes)) return NULL;
    WITHOUT_GIL(cached = file_is_cached(&self->file, offset, bytes));
    return PyBool_FromLong(cached);
}

static PyObject *File_reserve(FileObject *self, PyObject *args) {
    long long bytes;
    int status;
    if (!PyArg_ParseTuple(args, "L", &bytes)) return NULL;
    WITHOUT_GIL(status = fallocate(self->file.fd, 0, 0, bytes) ? errno : 0);
    bool no_room = status == ENOSPC || status == EDQUOT || status == EFBIG;
    return no_room ? raise_errno(status) : Py_NewRef(Py_None);
}

static PyMethodDef file_methods[] = {
    METHOD("read_cached", File_read_cached, METH_FASTCALL),
    METHOD("is_cached", File_is_cached, METH_VARARGS),
    METHOD("stat", File_stat, METH_NOARGS),
    METHOD("end_after_read", File_end_after_read, METH_NOARGS),
    METHOD("take_mapping", File_take_mapping, METH_VARARGS),
    METHOD("reserve", File_reserve, METH_VARARGS),
    METHOD("link", File_link, METH_VARARGS),
    METHOD("finished_members", File_finished_members, METH_NOARGS),
    METHOD("member_inodes", File_member_inodes, METH_NOARGS),
    METHOD("close", File_close, METH_NOARGS),
    METHOD("close_if_quick", File_close_if_quick, METH_NOARGS),
    {0},
};
static PyMemberDef file_members[] = {
    {"fd", T_INT, offsetof(FileObject, file.fd), READONLY, NULL},
    {"direct_errno", T_INT, offsetof(FileObject, file.direct_errno), READONLY, NULL},
    {"local", T_BOOL, offsetof(FileObject, file.local), READONLY, NULL},
    {"cache_kind", T_INT, offsetof(FileObject, file.cache_kind), READONLY, NULL},
    {"write_alignment", T_UINT, offsetof(FileObject, file.write_alignment), READONLY, NULL},
    {"mapped_bytes", T_PYSSIZET, offsetof(FileObject, file.map_bytes), READONLY, NULL},
    {"inode", T_ULONG, offsetof(FileObject, file.stat.st_ino), READONLY, NULL},
    {"device", T_ULONG, offsetof(FileObject, file.stat.st_dev), READONLY, NULL},
    {0},
};
static PyType_Slot file_slots[] = {
    {Py_tp_dealloc, File_dealloc},
    {Py_tp_methods, file_methods},
    {Py_tp_members, file_members},
    {0},
};

static PyMethodDef functions[] = {
    METHOD("open", open_file, METH_VARARGS),
    METHOD("open_cached", open_cached, METH_VARARGS),
    METHOD("open_set", open_set, METH_VARARGS),
    METHOD("open_striped", open_striped, METH_VARARGS),
    METHOD("open_memory", open_memory, METH_VARARGS),
    METHOD("open_remote", open_remote, METH_VARARGS),
    METHOD("open_drive", open_drive, METH_VARARGS),
    METHOD("memmove", move_memory, METH_VARARGS),
    METHOD("copy_by_kernel", copy_memory_by_kernel, METH_VARARGS),
    METHOD("inode_of", inode_of, METH_VARARGS),
    METHOD("is_plain", is_plain, METH_VARARGS),
    METHOD("local_file_systems", local_file_system_names, METH_NOARGS),
    {0},
};

bool add_file_type(PyObject *module) {
    return (file_type = add_type(module, MODULE ".NativeFile", sizeof(FileObject), file_slots)) &&
           !PyModule_AddFunctions(module, functions) && !PyModule_AddIntMacro(module, SET_READ) &&
           !PyModule_AddIntMacro(module, SET_PATCH) && !PyModule_AddIntMacro(module, SET_CREATE);
}
