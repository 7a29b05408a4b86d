/* The extension module gpuio.transports._iovec. _iovec.pyi documents it.
 *
 * The files of this folder:
 * - contiguous.c plans a transfer of one whole buffer, and vectored.c one of many pieces. plan.c
 *   has what they share.
 * - integers.c reads the offsets and the rows that the application gives.
 * - pieces.c builds a table of pieces, and overlap.c shows that no two of them overlap. */
#include "plan.h"

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "gpuio.transports._iovec", .m_size = -1,
};

PyMODINIT_FUNC PyInit__iovec(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_configure(module) && add_contiguous(module) && add_vectored(module) &&
        !PyModule_AddIntMacro(module, MAX_OFFSET))
        return module;
    Py_XDECREF(module);
    return NULL;
}
