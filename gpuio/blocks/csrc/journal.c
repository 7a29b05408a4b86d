/* Reads and writes a folder's table and journal, which _journal.py describes.
 *
 * Other processes wait for the journal's lock, so the GIL is never needed while that is held. A
 * function that returns an int returns 0 or an errno. */
#include "blocks.h"

#include <fcntl.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "threads.h"

enum { END_OFFSET = 32, RING_OFFSET = 64, POLL_NS = 100000, END_READS = 16 };
#define LOCK_TIMEOUT_NS UINT64_C(10000000000)

typedef struct {
    int journal, table;
    Digest seed;
    uint64_t ring_records;
} Files;

#define FILES_FORMAT "(ii(KK)K)"
#define FILES_FIELDS(f) &f.journal, &f.table, &f.seed.low, &f.seed.high, &f.ring_records

/* A file that ends too soon reads as zeros, which no check accepts. */
static int move_all(bool write, int fd, void *data, size_t nbytes, off_t offset) {
    for (size_t done = 0; done < nbytes;) {
        char *at = (char *)data + done;
        const ssize_t count = write ? pwrite(fd, at, nbytes - done, offset + done)
                                    : pread(fd, at, nbytes - done, offset + done);
        if (count < 0 && errno != EINTR) return errno;
        if (!count) return write ? EIO : (memset(at, 0, nbytes - done), 0);
        done += MAX(count, 0);
    }
    return 0;
}

static uint64_t check_of(const Files *files, const Record *record) {
    return siphash(files->seed, record, offsetof(Record, check)).low;
}

static int move_ring(const Files *files, bool write, Record *records, uint64_t first, size_t count) {
    const size_t start = first % files->ring_records;
    const size_t before_wrap = MIN(count, files->ring_records - start);
    return move_all(write, files->journal, records, before_wrap * sizeof *records,
                    RING_OFFSET + start * sizeof *records)
               ?: move_all(write, files->journal, records + before_wrap,
                           (count - before_wrap) * sizeof *records, RING_OFFSET);
}

/* The end is stored beside its complement, since a read may see half of a write. */
static int read_end(const Files *files, uint64_t *end) {
    for (int attempt = 0; attempt < END_READS; attempt++) {
        uint64_t pair[2];
        const int error = move_all(false, files->journal, pair, sizeof pair, END_OFFSET);
        if (error || (*end = pair[0]) == ~pair[1]) return error;
        sleep_ns(POLL_NS);
    }
    return EIO;
}

/* A writer may be overwriting the oldest quarter of the ring. */
static bool has_lost(const Files *files, uint64_t first, uint64_t end) {
    return end - first > files->ring_records - files->ring_records / 4;
}

/* Reads up to `*count` records from `first` on, and says how many. It says -1 if some are lost. */
static int read_journal(const Files *files, uint64_t first, Record *records, Py_ssize_t *count,
                        uint64_t *end) {
    const uint64_t most = *count;
    *count = -1;
    int error = read_end(files, end);
    if (error || has_lost(files, first, *end)) return error;
    const size_t found = MIN(most, *end - first);
    if (found && (error = move_ring(files, false, records, first, found) ?: read_end(files, end)))
        return error;
    for (size_t i = 0; i < found; i++)
        if (records[i].check != check_of(files, records + i)) return 0;
    if (!has_lost(files, first, *end)) *count = found;
    return 0;
}

static int set_lock(int fd, short type) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_len = 1};
    const uint64_t give_up_ns = now_ns() + LOCK_TIMEOUT_NS;
    while (fcntl(fd, F_OFD_SETLK, &range)) {
        if (errno != EAGAIN && errno != EACCES && errno != EINTR) return errno;
        if (now_ns() > give_up_ns) return EBUSY;
        sleep_ns(POLL_NS);
    }
    return 0;
}

/* This compares two records, which is also how the table orders them. */
static int compare_slots(const void *a, const void *b) {
    const uint32_t left = ((const Record *)a)->slot, right = ((const Record *)b)->slot;
    return (left > right) - (left < right);
}

/* Rejects each proposal whose slot has a record in the journal from `first` on. */
static int reject_conflicts(const Files *files, uint64_t first, uint64_t end,
                            const Record *proposals, size_t count, char *accepted) {
    Py_ssize_t found = MIN(end - first, files->ring_records);
    Record *newer = malloc((found + 1) * sizeof *newer);
    const int error = newer ? read_journal(files, first, newer, &found, &end) : ENOMEM;
    if (!error && found > 0) qsort(newer, found, sizeof *newer, compare_slots);
    for (size_t i = 0; !error && i < count; i++)
        accepted[i] =
            found >= 0 && !bsearch(proposals + i, newer, found, sizeof *newer, compare_slots);
    free(newer);
    return error;
}

/* Sorts the records, and writes each run of neighbours at once. */
static int write_table(const Files *files, Record *records, size_t count) {
    struct stat status;
    int error = fstat(files->table, &status) ? errno : 0;
    qsort(records, count, sizeof *records, compare_slots);
    /* Slots beyond the table's end are free already, and a full disk has no room to say so. */
    while (!error && count && records[count - 1].state == FREE &&
           (off_t)(records[count - 1].slot * sizeof *records) >= status.st_size)
        count--;
    for (size_t start = 0, stop = 1; !error && start < count; start = stop++) {
        while (stop < count && records[stop].slot == records[stop - 1].slot + 1) stop++;
        error = move_all(true, files->table, records + start, (stop - start) * sizeof *records,
                         (off_t)records[start].slot * sizeof *records);
    }
    return error;
}

/* Runs under the lock. `records` has room for the proposals. */
static int append(const Files *files, int64_t known_end, const Record *proposals, size_t count,
                  Record *records, char *accepted) {
    uint64_t end;
    memset(accepted, true, count);
    int error = read_end(files, &end);
    if (!error && known_end >= 0)
        error = reject_conflicts(files, known_end, end, proposals, count, accepted);
    if (error) return error;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (!accepted[i]) continue;
        records[kept] = proposals[i];
        records[kept++].check = check_of(files, proposals + i);
    }
    uint64_t new_end[2] = {end + kept, ~(end + kept)};
    return move_ring(files, true, records, end, kept)
               ?: write_table(files, records, kept)
               ?: move_all(true, files->journal, new_end, sizeof new_end, END_OFFSET);
}

static int lock_and_append(const Files *files, int64_t known_end, const Record *proposals,
                           size_t count, char *accepted) {
    Record *records = malloc((count + 1) * sizeof *records);
    int error = records ? set_lock(files->journal, F_WRLCK) : ENOMEM;
    if (!error) {
        error = append(files, known_end, proposals, count, records, accepted);
        set_lock(files->journal, F_UNLCK);
    }
    free(records);
    return error;
}

/* A record that is damaged, torn or out of place becomes that of a free slot. */
static int read_table(const Files *files, uint32_t first, Record *records, size_t count) {
    const int error = move_all(false, files->table, records, count * sizeof *records,
                               (off_t)first * sizeof *records);
    for (size_t i = 0; !error && i < count; i++)
        if (records[i].slot != first + i || records[i].check != check_of(files, records + i))
            records[i] = (Record){.slot = first + i};
    return error;
}

/* The Python bindings */

static PyObject *result_or_raise(int error, PyObject *result) {
    if (!error) return result;
    Py_XDECREF(result);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *py_read_journal(PyObject *Py_UNUSED(module), PyObject *args) {
    Files files;
    uint64_t first, end;
    Py_ssize_t count;
    int error;
    if (!PyArg_ParseTuple(args, FILES_FORMAT "Kn", FILES_FIELDS(files), &first, &count)) return NULL;
    Record *records = malloc((count + 1) * sizeof *records);
    if (!records) return PyErr_NoMemory();
    WITHOUT_GIL(error = read_journal(&files, first, records, &count, &end));
    PyObject *result = error ? NULL
                             : Py_BuildValue("Ky#", end, count < 0 ? NULL : (char *)records,
                                             MAX(count, 0) * (Py_ssize_t)sizeof *records);
    free(records);
    return result_or_raise(error, result);
}

static PyObject *py_append(PyObject *Py_UNUSED(module), PyObject *args) {
    Files files;
    long long known_end;
    const Record *proposals;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, FILES_FORMAT "Ly#", FILES_FIELDS(files), &known_end, &proposals,
                          &nbytes))
        return NULL;
    const size_t count = nbytes / sizeof *proposals;
    if (count > files.ring_records / 4) return PyErr_Format(PyExc_ValueError, "too many records");
    char *accepted;
    PyObject *result = new_bytes(count, &accepted);
    int error = 0;
    if (result) WITHOUT_GIL(error = lock_and_append(&files, known_end, proposals, count, accepted));
    return result_or_raise(error, result);
}

static PyObject *py_read_table(PyObject *Py_UNUSED(module), PyObject *args) {
    Files files;
    unsigned first, count;
    if (!PyArg_ParseTuple(args, FILES_FORMAT "II", FILES_FIELDS(files), &first, &count)) return NULL;
    Record *records;
    PyObject *result = new_bytes(count * sizeof *records, &records);
    int error = 0;
    if (result) WITHOUT_GIL(error = read_table(&files, first, records, count));
    return result_or_raise(error, result);
}

static PyObject *py_lock_journal(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, is_locked, error;
    if (!PyArg_ParseTuple(args, "ip", &fd, &is_locked)) return NULL;
    WITHOUT_GIL(error = set_lock(fd, is_locked ? F_WRLCK : F_UNLCK));
    return result_or_raise(error, Py_NewRef(Py_None));
}

static PyObject *py_share_byte(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, is_locked, is_local, error;
    long long byte;
    if (!PyArg_ParseTuple(args, "iLpp", &fd, &byte, &is_locked, &is_local)) return NULL;
    struct flock lock = {.l_type = is_locked ? F_RDLCK : F_UNLCK, .l_start = byte, .l_len = 1};
    if (is_local) error = fcntl(fd, F_OFD_SETLK, &lock) ? errno : 0;
    else WITHOUT_GIL(error = fcntl(fd, F_OFD_SETLK, &lock) ? errno : 0);
    return result_or_raise(error, Py_NewRef(Py_None));
}

bool add_journal(PyObject *module) {
    static PyMethodDef functions[] = {
        METHOD("read_journal", py_read_journal, METH_VARARGS),
        METHOD("append", py_append, METH_VARARGS),
        METHOD("read_table", py_read_table, METH_VARARGS),
        METHOD("lock_journal", py_lock_journal, METH_VARARGS),
        METHOD("share_byte", py_share_byte, METH_VARARGS),
        {0},
    };
    return !PyModule_AddFunctions(module, functions) &&
           !PyModule_AddIntMacro(module, END_OFFSET) && !PyModule_AddIntMacro(module, RING_OFFSET);
}
