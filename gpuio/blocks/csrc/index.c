/* The table of a tier's slots in memory, with a hash table of their digests.
 *
 * The order of eviction is a segmented LRU. A new block is on PROBATION, and a hit makes it
 * PROTECTED. Each of those states has a list, from its oldest block to its newest. A slot that has
 * no pins is in the list of its state, or in the bitmap if it is FREE. A slot that has pins is in
 * neither, and so cannot be taken. */
#include <sys/param.h>

#include "blocks.h"
#include "structmember.h"

/* A link is a slot's number plus one, so that memory which is full of zeros is an empty index. */
typedef uint32_t Link;

typedef struct {
    Digest digest;
    uint64_t stamp;
    uint32_t checksum, nbytes, pins;
    Link next_in_bucket, older, newer;
    uint8_t state;
    bool is_changed;
} Entry;

typedef struct {
    Link oldest, newest;
    uint32_t count;
} List;

typedef struct {
    PyObject_HEAD
    Entry *entries;
    Link *buckets;
    uint64_t *taken;   /* A slot's bit is clear if the slot is free and has no pins. */
    uint64_t *pinned;  /* A slot's bit is set if the slot has pins. */
    uint32_t *changed; /* These are the slots whose `is_changed` is set. */
    uint32_t slot_count, limit, bucket_mask, block_count, changed_count;
    uint64_t block_bytes, clock;
    List lists[PROTECTED + 1];
} Index;

enum { WORD_BITS = 64, LOOKUPS_AT_ONCE = 32 };

static bool has_block(const Entry *entry) { return entry->state >= PROBATION; }
static uint64_t bit_of(uint32_t slot) { return UINT64_C(1) << slot % WORD_BITS; }
static Entry *linked(const Index *index, Link link) { return index->entries + link - 1; }

/* The lists and the bitmap */

static void unlist(Index *index, uint32_t slot) {
    const Entry *entry = index->entries + slot;
    if (entry->pins) return;
    if (entry->state == FREE) index->taken[slot / WORD_BITS] |= bit_of(slot);
    if (!has_block(entry)) return;
    List *list = index->lists + entry->state;
    *(entry->older ? &linked(index, entry->older)->newer : &list->oldest) = entry->newer;
    *(entry->newer ? &linked(index, entry->newer)->older : &list->newest) = entry->older;
    list->count--;
}

static void enlist(Index *index, uint32_t slot) {
    Entry *entry = index->entries + slot;
    if (entry->pins) return;
    if (entry->state == FREE) index->taken[slot / WORD_BITS] &= ~bit_of(slot);
    if (!has_block(entry)) return;
    List *list = index->lists + entry->state;
    entry->older = list->newest, entry->newer = 0;
    *(list->newest ? &linked(index, list->newest)->newer : &list->oldest) = slot + 1;
    list->newest = slot + 1;
    list->count++;
    /* At most three quarters of the slots are protected. */
    if (entry->state == PROTECTED && list->count > index->limit * 3 / 4) {
        const uint32_t oldest = list->oldest - 1;
        unlist(index, oldest);
        index->entries[oldest].state = PROBATION;
        enlist(index, oldest);
    }
}

/* The hash table. Two processes may have stored one digest in two slots. */

static Link *bucket_of(const Index *index, Digest digest) {
    return index->buckets + (digest.low & index->bucket_mask);
}

static bool are_equal(Digest a, Digest b) { return a.low == b.low && a.high == b.high; }

/* Finds a few digests, or gives -1. Their cache misses overlap, which takes most of the time. */
static void look_up(const Index *index, const Digest *digests, size_t count, int32_t *slots) {
    for (size_t i = 0; i < count; i++) __builtin_prefetch(bucket_of(index, digests[i]));
    for (size_t i = 0; i < count; i++)
        if ((slots[i] = *bucket_of(index, digests[i]) - 1) >= 0)
            __builtin_prefetch(index->entries + slots[i]);
    for (size_t i = 0; i < count; i++)
        while (slots[i] >= 0 && !are_equal(index->entries[slots[i]].digest, digests[i]))
            slots[i] = index->entries[slots[i]].next_in_bucket - 1;
}

/* Gives the record's content to its slot, which must not be listed. */
static void assign(Index *index, const Record *record) {
    Entry *entry = index->entries + record->slot;
    if (has_block(entry)) {
        Link *link = bucket_of(index, entry->digest);
        while (*link != record->slot + 1) link = &linked(index, *link)->next_in_bucket;
        *link = entry->next_in_bucket;
        index->block_count--, index->block_bytes -= entry->nbytes;
    }
    entry->digest = record->digest, entry->stamp = record->stamp, entry->state = record->state;
    entry->checksum = record->checksum, entry->nbytes = record->nbytes;
    if (has_block(entry)) {
        Link *bucket = bucket_of(index, entry->digest);
        entry->next_in_bucket = *bucket, *bucket = record->slot + 1;
        index->block_count++, index->block_bytes += entry->nbytes;
        index->clock = MAX(index->clock, entry->stamp);
    }
}

/* Changes of one slot */

static Record record_of(const Index *index, uint32_t slot) {
    const Entry *entry = index->entries + slot;
    return (Record){entry->digest, entry->stamp, slot, entry->checksum, entry->nbytes, entry->state, 0};
}

static void mark_changed(Index *index, uint32_t slot) {
    if (!index->entries[slot].is_changed) index->changed[index->changed_count++] = slot;
    index->entries[slot].is_changed = true;
}

static void replace(Index *index, const Record *record) {
    unlist(index, record->slot);
    assign(index, record);
    enlist(index, record->slot);
}

static void apply(Index *index, const Record *record) {
    const Entry *entry = index->entries + record->slot;
    const bool is_old_news = has_block(entry) && record->state >= PROBATION &&
                             are_equal(entry->digest, record->digest) &&
                             entry->checksum == record->checksum && record->stamp <= entry->stamp;
    if (!is_old_news) replace(index, record);
}

static void free_slot(Index *index, uint32_t slot) {
    replace(index, &(Record){.slot = slot, .stamp = 1, .state = FREE});
    mark_changed(index, slot);
}

static void pin(Index *index, uint32_t slot) {
    unlist(index, slot);
    index->entries[slot].pins++;
    index->pinned[slot / WORD_BITS] |= bit_of(slot);
}

static void unpin(Index *index, uint32_t slot) {
    Entry *entry = index->entries + slot;
    if (!entry->pins) return;
    if (entry->pins == 1 && entry->state == CLAIMED && !entry->stamp) free_slot(index, slot);
    if (!--entry->pins) index->pinned[slot / WORD_BITS] &= ~bit_of(slot);
    enlist(index, slot);
}

static void touch(Index *index, uint32_t slot, bool is_hit) {
    Entry *entry = index->entries + slot;
    unlist(index, slot);
    entry->stamp = ++index->clock;
    if (is_hit) entry->state = PROTECTED;
    enlist(index, slot);
    mark_changed(index, slot);
}

/* Returns the slot to take next, or -1. No free slot lies before the word `*word` of the bitmap. */
static int64_t choose_slot(const Index *index, uint32_t *word) {
    for (; *word * WORD_BITS < index->limit; ++*word) {
        if (!~index->taken[*word]) continue;
        const uint32_t slot = *word * WORD_BITS + __builtin_ctzll(~index->taken[*word]);
        if (slot < index->limit) return slot;
    }
    const List *probation = index->lists + PROBATION, *protected = index->lists + PROTECTED;
    if (probation->count) return probation->oldest - 1;
    return protected->count > index->limit / 2 ? (int64_t)protected->oldest - 1 : -1;
}

/* Reading arguments. Each function sets an exception and returns false on failure. */

static bool check_slot(const Index *index, uint32_t slot) {
    return slot < index->slot_count || PyErr_Format(PyExc_IndexError, "there is no slot %u", slot);
}

static bool read_items(PyObject *bytes, size_t item_bytes, void *items_out, size_t *count) {
    char *content;
    Py_ssize_t nbytes;
    if (PyBytes_AsStringAndSize(bytes, &content, &nbytes)) return false;
    memcpy(items_out, &content, sizeof content);
    *count = nbytes / item_bytes;
    return true;
}

static bool read_slots(const Index *index, PyObject *bytes, const uint32_t **slots, size_t *count) {
    bool ok = read_items(bytes, sizeof **slots, slots, count);
    for (size_t i = 0; ok && i < *count; i++) ok = check_slot(index, (*slots)[i]);
    return ok;
}

static bool is_valid(const Index *index, const Record *record) {
    return record->slot < index->slot_count && record->state <= PROTECTED;
}

/* The methods */

static PyObject *Index_find(Index *self, PyObject *bytes) {
    const Digest *digests;
    size_t count;
    int32_t *slots;
    if (!read_items(bytes, sizeof *digests, &digests, &count)) return NULL;
    PyObject *result = new_bytes(count * sizeof *slots, &slots);
    for (size_t i = 0; result && i < count; i += LOOKUPS_AT_ONCE)
        look_up(self, digests + i, MIN(count - i, LOOKUPS_AT_ONCE), slots + i);
    return result;
}

static PyObject *Index_touch(Index *self, PyObject *args) {
    const Digest *digests;
    Py_ssize_t nbytes;
    int is_hit;
    char *found;
    if (!PyArg_ParseTuple(args, "y#p", &digests, &nbytes, &is_hit)) return NULL;
    size_t left = nbytes / sizeof *digests;
    PyObject *result = new_bytes(left, &found);
    while (result && left) {
        int32_t slots[LOOKUPS_AT_ONCE];
        size_t count = MIN(left, LOOKUPS_AT_ONCE);
        look_up(self, digests + left - count, count, slots);
        while (count--)
            if ((found[--left] = slots[count] >= 0)) touch(self, slots[count], is_hit);
    }
    return result;
}

static PyObject *records_of(const Index *index, const uint32_t *slots, size_t count) {
    Record *records;
    PyObject *result = new_bytes(count * sizeof *records, &records);
    for (size_t i = 0; result && i < count; i++) records[i] = record_of(index, slots[i]);
    return result;
}

static PyObject *Index_records(Index *self, PyObject *bytes) {
    const uint32_t *slots;
    size_t count;
    return read_slots(self, bytes, &slots, &count) ? records_of(self, slots, count) : NULL;
}

/* Goes from the last slot to the first, so that the first ends as the newest. */
static PyObject *for_each_slot(Index *index, PyObject *bytes, void (*change)(Index *, uint32_t)) {
    const uint32_t *slots;
    size_t count;
    if (!read_slots(index, bytes, &slots, &count)) return NULL;
    while (count--) change(index, slots[count]);
    Py_RETURN_NONE;
}

static PyObject *Index_pin(Index *self, PyObject *slots) { return for_each_slot(self, slots, pin); }
static PyObject *Index_unpin(Index *self, PyObject *slots) {
    return for_each_slot(self, slots, unpin);
}
static PyObject *Index_free(Index *self, PyObject *slots) {
    return for_each_slot(self, slots, free_slot);
}
static PyObject *Index_mark_changed(Index *self, PyObject *slots) {
    return for_each_slot(self, slots, mark_changed);
}

/* The arguments of `find_wanted`. Each table has an item for each digest, or else is NULL. */
typedef struct {
    const Digest *digests;
    const char *skipped;
    const int64_t *sizes;
    size_t count;
} Wanted;

static bool read_wanted(PyObject *args, Wanted *wanted) {
    Py_ssize_t digest_bytes, flag_bytes = 0, size_bytes = 0;
    *wanted = (Wanted){0};
    if (!PyArg_ParseTuple(args, "y#|z#z#", &wanted->digests, &digest_bytes, &wanted->skipped,
                          &flag_bytes, &wanted->sizes, &size_bytes))
        return false;
    wanted->count = digest_bytes / sizeof(Digest);
    if ((!wanted->skipped || (size_t)flag_bytes == wanted->count) &&
        (!wanted->sizes || (size_t)size_bytes == wanted->count * sizeof *wanted->sizes))
        return true;
    return PyErr_Format(PyExc_ValueError, "the tables differ in length") != NULL;
}

/* Gives the places and the slots of the wanted blocks that are present, and returns their count. */
static size_t find_wanted(const Index *index, const Wanted *wanted, int64_t *places,
                          int32_t *slots) {
    for (size_t i = 0; i < wanted->count; i += LOOKUPS_AT_ONCE)
        look_up(index, wanted->digests + i, MIN(wanted->count - i, LOOKUPS_AT_ONCE), slots + i);
    size_t found = 0;
    for (size_t i = 0; i < wanted->count; i++) {
        if (slots[i] < 0 || (wanted->skipped && wanted->skipped[i]) ||
            (wanted->sizes && wanted->sizes[i] != index->entries[slots[i]].nbytes))
            continue;
        places[found] = i;
        slots[found++] = slots[i];
    }
    return found;
}

static PyObject *Index_find_wanted(Index *self, PyObject *args) {
    Wanted wanted;
    if (!read_wanted(args, &wanted)) return NULL;
    int64_t *places = PyMem_New(int64_t, wanted.count);
    int32_t *slots = PyMem_New(int32_t, wanted.count);
    PyObject *result = NULL;
    if (places && slots) {
        const size_t found = find_wanted(self, &wanted, places, slots);
        result = Py_BuildValue("y#y#", places, found * sizeof *places, slots, found * sizeof *slots);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(places);
    PyMem_Free(slots);
    return result;
}

static PyObject *Index_reserve(Index *self, PyObject *argument) {
    const size_t wanted = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    Record *old = PyMem_Calloc(wanted + 1, sizeof *old);
    if (!old) return PyErr_NoMemory();
    uint32_t word = 0, count = 0;
    for (int64_t slot; count < wanted && (slot = choose_slot(self, &word)) >= 0;) {
        old[count++] = record_of(self, slot);
        pin(self, slot);
        assign(self, &(Record){.slot = slot, .state = CLAIMED});
    }
    PyObject *result = PyBytes_FromStringAndSize((char *)old, count * sizeof *old);
    PyMem_Free(old);
    return result;
}

static PyObject *Index_apply(Index *self, PyObject *bytes) {
    const Record *records;
    size_t count;
    if (!read_items(bytes, sizeof *records, &records, &count)) return NULL;
    for (size_t i = 0; i < count; i++)
        if (is_valid(self, records + i)) apply(self, records + i);
    Py_RETURN_NONE;
}

static PyObject *Index_take_changes(Index *self, PyObject *argument) {
    const size_t most = PyLong_AsSize_t(argument), count = MIN(most, self->changed_count);
    if (PyErr_Occurred()) return NULL;
    const uint32_t *slots = self->changed + (self->changed_count -= count);
    for (size_t i = 0; i < count; i++) self->entries[slots[i]].is_changed = false;
    return records_of(self, slots, count);
}

static void load(Index *index, const Record *records, size_t count) {
    for (const Record *record = records; record < records + count; record++) {
        if (record + LOOKUPS_AT_ONCE < records + count)
            __builtin_prefetch(bucket_of(index, record[LOOKUPS_AT_ONCE].digest));
        if (!is_valid(index, record) || index->entries[record->slot].state != FREE) continue;
        if (record->state != FREE) unlist(index, record->slot);
        assign(index, record);
    }
}

static PyObject *Index_load(Index *self, PyObject *bytes) {
    const Record *records;
    size_t count;
    if (!read_items(bytes, sizeof *records, &records, &count)) return NULL;
    WITHOUT_GIL(load(self, records, count));
    Py_RETURN_NONE;
}

typedef struct {
    uint64_t stamp;
    uint32_t slot;
} StampedSlot;

static int compare_stamps(const void *a, const void *b) {
    const uint64_t left = ((const StampedSlot *)a)->stamp, right = ((const StampedSlot *)b)->stamp;
    return (left > right) - (left < right);
}

static bool list_by_stamps(Index *index) {
    StampedSlot *order = malloc((index->block_count + 1) * sizeof *order);
    if (!order) return false;
    for (uint32_t slot = 0, count = 0; count < index->block_count; slot++)
        if (has_block(index->entries + slot))
            order[count++] = (StampedSlot){index->entries[slot].stamp, slot};
    qsort(order, index->block_count, sizeof *order, compare_stamps);
    for (uint32_t i = 0; i < index->block_count; i++) enlist(index, order[i].slot);
    free(order);
    return true;
}

static PyObject *Index_finish_loading(Index *self, PyObject *Py_UNUSED(args)) {
    bool ok;
    WITHOUT_GIL(ok = list_by_stamps(self));
    return ok ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *Index_inherit(Index *self, PyObject *argument) {
    const Index *old = (Index *)argument;
    if (!Py_IS_TYPE(argument, Py_TYPE((PyObject *)self)) || old->slot_count != self->slot_count)
        return PyErr_Format(PyExc_ValueError, "expected an index of as many slots");
    for (uint32_t word = 0; word * WORD_BITS < self->slot_count; word++)
        for (uint64_t bits = old->pinned[word]; bits; bits &= bits - 1) {
            const uint32_t slot = word * WORD_BITS + __builtin_ctzll(bits);
            pin(self, slot);
            self->entries[slot].pins = old->entries[slot].pins;
        }
    self->limit = old->limit;
    Py_RETURN_NONE;
}

static PyObject *Index_set_limit(Index *self, PyObject *argument) {
    const size_t limit = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    self->limit = MIN(limit, self->slot_count);
    Py_RETURN_NONE;
}

static void allocate(Index *index) {
    const size_t count = index->slot_count;
    size_t bucket_count = 1;
    while (bucket_count < 2 * count) bucket_count *= 2;
    index->bucket_mask = bucket_count - 1;
    index->entries = calloc(count, sizeof *index->entries);
    index->taken = calloc(howmany(count, WORD_BITS), sizeof *index->taken);
    index->pinned = calloc(howmany(count, WORD_BITS), sizeof *index->pinned);
    index->changed = calloc(count, sizeof *index->changed);
    /* Buckets are used at random, so their page faults are taken now, and not on the event loop. */
    if ((index->buckets = malloc(bucket_count * sizeof(Link))))
        explicit_bzero(index->buckets, bucket_count * sizeof(Link));
}

static void Index_dealloc(Index *self) {
    void *arrays[] = {self->entries, self->buckets, self->taken, self->pinned, self->changed};
    WITHOUT_GIL(for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]));
    free_object(self);
}

enum { MAX_SLOTS = 1 << 24 };

static PyObject *Index_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int count;
    if (!PyArg_ParseTuple(args, "i", &count)) return NULL;
    if (count < 1 || count > MAX_SLOTS) return PyErr_Format(PyExc_ValueError, "%d slots", count);
    Index *self = (Index *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->slot_count = self->limit = count;
    WITHOUT_GIL(allocate(self));
    if (self->entries && self->buckets && self->taken && self->pinned && self->changed)
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

#define READ_ONLY(name, type) {#name, type, offsetof(Index, name), READONLY, NULL}

bool add_index(PyObject *module) {
    static PyMemberDef members[] = {
        READ_ONLY(slot_count, T_UINT),
        READ_ONLY(limit, T_UINT),
        READ_ONLY(block_count, T_UINT),
        READ_ONLY(changed_count, T_UINT),
        READ_ONLY(block_bytes, T_ULONGLONG),
        READ_ONLY(clock, T_ULONGLONG),
        {0},
    };
    static PyMethodDef methods[] = {
        METHOD("find", Index_find, METH_O),
        METHOD("find_wanted", Index_find_wanted, METH_VARARGS),
        METHOD("touch", Index_touch, METH_VARARGS),
        METHOD("records", Index_records, METH_O),
        METHOD("pin", Index_pin, METH_O),
        METHOD("unpin", Index_unpin, METH_O),
        METHOD("free", Index_free, METH_O),
        METHOD("mark_changed", Index_mark_changed, METH_O),
        METHOD("reserve", Index_reserve, METH_O),
        METHOD("apply", Index_apply, METH_O),
        METHOD("take_changes", Index_take_changes, METH_O),
        METHOD("load", Index_load, METH_O),
        METHOD("finish_loading", Index_finish_loading, METH_NOARGS),
        METHOD("inherit", Index_inherit, METH_O),
        METHOD("set_limit", Index_set_limit, METH_O),
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, Index_new},
        {Py_tp_dealloc, Index_dealloc},
        {Py_tp_members, members},
        {Py_tp_methods, methods},
        {0},
    };
    return add_type(module, MODULE ".Index", sizeof(Index), slots) &&
           !PyModule_AddIntMacro(module, MAX_SLOTS);
}
