/* The extension module gpuio.chunked._native, which does the work for each chunk.
 *
 * assembler.c  decodes a tile's chunks, and copies their elements to their places
 * queue.c      the queue of tiles, and the loop of the threads that work on them
 * buffers.c    host memory that is used again as soon as it is dropped */
#include "chunked.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = MODULE, .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_buffers(module) && add_assembler(module) && add_queue(module)))
        Py_CLEAR(module);
    return module;
}
