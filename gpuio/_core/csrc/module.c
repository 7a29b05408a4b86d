/* The module, and the Python objects that the other files use. core.h lists those files. */
#include "core.h"

struct Names names;
struct Imports python;

static PyObject *import_name(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return value;
}

static bool look_up_objects(void) {
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name)) &&
#define IMPORT(module, name) (python.name = import_name(module, #name)) &&
    return NAMES(INTERN) IMPORTS(IMPORT)(python.zero = PyLong_FromLong(0)) &&
           (python.empty_tuple = PyTuple_New(0)) && (python.one_none = PyTuple_Pack(1, Py_None));
}

PyTypeObject *add_record_type(PyObject *module, const char *name, size_t size, PyType_Slot *slots) {
    unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC;
    PyTypeObject *type =
        (PyTypeObject *)PyType_FromSpec(&(PyType_Spec){name, size, 0, flags, slots});
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = MODULE, .m_size = -1};

PyMODINIT_FUNC PyInit__records(void) {
    PyObject *module = look_up_objects() ? PyModule_Create(&definition) : NULL;
    if (module && add_operation_type(module) && add_executor_type(module) &&
        add_queue_types(module) && add_awaitable_type(module) && add_stats_types(module))
        return module;
    Py_XDECREF(module);
    return NULL;
}
