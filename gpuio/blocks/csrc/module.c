/* The extension module gpuio.blocks._tables, which does a block store's work for each key.
 *
 * hashing.c  digests of keys, and checksums of blocks
 * index.c    the table of a tier's slots in memory, and their order of eviction
 * journal.c  the reads and writes of a folder's table and journal
 * pieces.c   the tables of pieces that are moved or checksummed */
#include "blocks.h"

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = MODULE, .m_size = -1};

PyMODINIT_FUNC PyInit__tables(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        !(add_hashing(module) && add_index(module) && add_journal(module) && add_pieces(module)))
        Py_CLEAR(module);
    return module;
}
