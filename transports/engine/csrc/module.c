/* The extension module gpuio.transports.engine._engine. */
#include "py_objects.h"

const DeviceApi *device;

static PyObject *ring_errno(PyObject *Py_UNUSED(module), PyObject *args) {
    int for_commands = false;
    if (!PyArg_ParseTuple(args, "|p", &for_commands)) return NULL;
    Ring *ring = ring_open(for_commands ? COMMAND_RING : PLAIN_RING);
    int status = ring ? 0 : errno;
    ring_close(ring);
    return PyLong_FromLong(status);
}

static PyMethodDef functions[] = {METHOD("ring_errno", ring_errno, METH_VARARGS), {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = MODULE,
    .m_size = -1,
    .m_methods = functions,
};

static bool add_constants(PyObject *module) {
    return !(PyModule_AddIntMacro(module, BY_CPU) || PyModule_AddIntMacro(module, BY_COPY_ENGINE) ||
             PyModule_AddIntMacro(module, BY_STAGING) || PyModule_AddIntMacro(module, BY_GPU) ||
             PyModule_AddIntMacro(module, READ_IN_PLACE) ||
             PyModule_AddIntMacro(module, RING_REFUSED) ||
             PyModule_AddIntMacro(module, DIRECT_REFUSED) ||
             PyModule_AddIntMacro(module, PINNING_REFUSED));
}

PyMODINIT_FUNC PyInit__engine(void) {
    if (!(device = PyCapsule_Import(DEVICE_API, 0))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && add_conn_pool_type(module) && add_file_type(module) && add_pool_types(module) &&
        add_fault_server_type(module) && add_folder_functions(module) && add_tls_type(module) &&
        add_slice_jobs_type(module) && add_known_file_type(module) &&
        add_cached_file_functions(module) && add_constants(module))
        return module;
    Py_XDECREF(module);
    return NULL;
}
