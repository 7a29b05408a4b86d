/* Makes the digests of keys, and the checksums of blocks. */
#include "blocks.h"

/* Each kind of key has its own seed, so that 7, "7" and b"7" differ. */
enum { BYTES_KEY = 1, TEXT_KEY, INTEGER_KEY, LONG_INTEGER_KEY };

static Digest digest_of(Digest seed, int kind, const void *data, size_t nbytes) {
    seed.low ^= kind;
    return siphash(seed, data, nbytes);
}

/* Takes the reference to `bytes`, which is NULL if an exception is set. */
static bool hash_new_bytes(Digest seed, int kind, PyObject *bytes, Digest *digest) {
    if (!bytes) return false;
    *digest = digest_of(seed, kind, PyBytes_AsString(bytes), PyBytes_Size(bytes));
    Py_DECREF(bytes);
    return true;
}

static bool hash_text(Digest seed, int kind, PyObject *text, Digest *digest) {
    Py_ssize_t nbytes;
    const char *utf8 = PyUnicode_AsUTF8AndSize(text, &nbytes);
    if (utf8) return *digest = digest_of(seed, kind, utf8, nbytes), true;
    PyErr_Clear(); /* The text has a lone surrogate. */
    PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass");
    return hash_new_bytes(seed, kind, bytes, digest);
}

static bool hash_integer(Digest seed, PyObject *key, Digest *digest) {
    int overflow;
    const long long value = PyLong_AsLongLongAndOverflow(key, &overflow);
    if (value == -1 && PyErr_Occurred()) return false;
    if (!overflow) {
        const uint64_t word = htole64(value);
        return *digest = digest_of(seed, INTEGER_KEY, &word, sizeof word), true;
    }
    PyObject *text = PyNumber_ToBase(key, 16);
    const bool ok = text && hash_text(seed, LONG_INTEGER_KEY, text, digest);
    Py_XDECREF(text);
    return ok;
}

static bool hash_key(Digest seed, PyObject *key, Digest *digest) {
    if (PyBytes_CheckExact(key) || PyBytes_Check(key)) {
        char *content;
        Py_ssize_t nbytes;
        PyBytes_AsStringAndSize(key, &content, &nbytes);
        return *digest = digest_of(seed, BYTES_KEY, content, nbytes), true;
    }
    if (PyUnicode_Check(key)) return hash_text(seed, TEXT_KEY, key, digest);
    if (PyByteArray_Check(key) || PyMemoryView_Check(key))
        return hash_new_bytes(seed, BYTES_KEY, PyBytes_FromObject(key), digest);
    if (PyIndex_Check(key)) return hash_integer(seed, key, digest);
    PyObject *name = PyType_GetName(Py_TYPE(key));
    if (name) PyErr_Format(PyExc_TypeError, "a key is bytes, text or an integer, not %U", name);
    Py_XDECREF(name);
    return false;
}

static PyObject *digests_of(PyObject *Py_UNUSED(module), PyObject *args) {
    Digest seed, *digests;
    PyObject *keys;
    if (!PyArg_ParseTuple(args, "(KK)O!", &seed.low, &seed.high, &PyTuple_Type, &keys)) return NULL;
    const Py_ssize_t count = PyTuple_Size(keys);
    PyObject *result = new_bytes(count * sizeof *digests, &digests);
    for (Py_ssize_t i = 0; result && i < count; i++)
        if (!hash_key(seed, PyTuple_GetItem(keys, i), digests + i)) Py_CLEAR(result);
    return result;
}

static PyObject *block_checksums(PyObject *Py_UNUSED(module), PyObject *args) {
    const Digest *digests;
    const char *crcs;
    Py_ssize_t digest_bytes, crc_bytes;
    if (!PyArg_ParseTuple(args, "y#y#", &digests, &digest_bytes, &crcs, &crc_bytes)) return NULL;
    const size_t count = digest_bytes / sizeof *digests, each = count ? crc_bytes / count : 0;
    uint32_t *checksums;
    PyObject *result = new_bytes(count * sizeof *checksums, &checksums);
    for (size_t i = 0; result && i < count; i++)
        checksums[i] = siphash(digests[i], crcs + i * each, each).low;
    return result;
}

bool add_hashing(PyObject *module) {
    static PyMethodDef functions[] = {
        METHOD("digests_of", digests_of, METH_VARARGS),
        METHOD("block_checksums", block_checksums, METH_VARARGS),
        {0},
    };
    return !PyModule_AddFunctions(module, functions);
}
