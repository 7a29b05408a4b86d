/* The queue of tiles, and the loop of the threads that work on them.
 *
 * A thread takes the oldest tile that nobody has begun. If there is none, it helps with the tile
 * that has the most chunks left. So in a long read each thread has a tile to itself, but a small
 * read, and the end of a long one, still use every thread.
 *
 * A thread needs no GIL to take a tile, so the tiles of a burst of fetches are decoded while the
 * application is still making the later ones. Only one thread at a time waits for the GIL to report
 * finished tiles, and the others go on. Nobody waits for the GIL while holding the mutex. */
#include "chunked.h"

#include <pthread.h>
#include <time.h>

TAILQ_HEAD(TileList, Assembler);

typedef struct Sleeper {
    pthread_cond_t wakeup;
    bool is_woken;
    LIST_ENTRY(Sleeper) link;
} Sleeper;

typedef struct {
    PyObject_HEAD
    pthread_mutex_t mutex;
    struct TileList waiting, running, finished; /* Each holds a reference to its tiles. */
    LIST_HEAD(, Sleeper) sleepers;              /* The first has the warmest caches. */
    int thread_count, max_threads;
    bool has_reporter, is_closed;
} TileQueue;

/* The next three functions are called under the mutex. */

static void wake_first(TileQueue *queue) {
    Sleeper *sleeper = LIST_FIRST(&queue->sleepers);
    LIST_REMOVE(sleeper, link);
    sleeper->is_woken = true;
    pthread_cond_signal(&sleeper->wakeup);
}

/* Return false if the time has run out. */
static bool sleep_until_woken(TileQueue *queue, Sleeper *self, double seconds) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    const int64_t nanoseconds = until.tv_nsec + (int64_t)(seconds * 1e9);
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    self->is_woken = false;
    LIST_INSERT_HEAD(&queue->sleepers, self, link);
    while (!self->is_woken && !pthread_cond_timedwait(&self->wakeup, &queue->mutex, &until)) {}
    if (!self->is_woken) LIST_REMOVE(self, link);
    return self->is_woken;
}

/* Return the tile that this thread is to work on, or NULL. */
static Assembler *join_tile(TileQueue *queue) {
    Assembler *chosen = TAILQ_FIRST(&queue->waiting), *tile;
    if (chosen) {
        TAILQ_REMOVE(&queue->waiting, chosen, link);
        TAILQ_INSERT_TAIL(&queue->running, chosen, link);
    } else {
        TAILQ_FOREACH(tile, &queue->running, link)
            if (count_unclaimed(tile) > (chosen ? count_unclaimed(chosen) : 0)) chosen = tile;
    }
    if (chosen) chosen->thread_count++;
    return chosen;
}

/* Call `on_finished` with one tile, or for NULL with all that are in `finished`. */
static void report(TileQueue *queue, Worker *worker, Assembler *only, PyObject *on_finished) {
    struct TileList tiles = TAILQ_HEAD_INITIALIZER(tiles);
    PyEval_RestoreThread(worker->thread);
    if (only) {
        TAILQ_INSERT_TAIL(&tiles, only, link);
    } else {
        pthread_mutex_lock(&queue->mutex);
        TAILQ_CONCAT(&tiles, &queue->finished, link);
        queue->has_reporter = false;
        pthread_mutex_unlock(&queue->mutex);
    }
    PyObject *list = PyList_New(0);
    for (Assembler *tile; (tile = TAILQ_FIRST(&tiles));) {
        TAILQ_REMOVE(&tiles, tile, link);
        append_or_drop(&list, (PyObject *)tile);
    }
    PyObject *result = list ? PyObject_CallFunctionObjArgs(on_finished, list, NULL) : NULL;
    if (!result) PyErr_WriteUnraisable(on_finished);
    Py_XDECREF(result);
    Py_XDECREF(list);
    worker->thread = PyEval_SaveThread();
}

/* This is entered and left under the mutex. */
static void work_on(TileQueue *queue, Worker *worker, Assembler *tile, PyObject *on_finished) {
    pthread_mutex_unlock(&queue->mutex);
    assemble(tile, worker);
    pthread_mutex_lock(&queue->mutex);
    if (--tile->thread_count) return;
    TAILQ_REMOVE(&queue->running, tile, link);
    /* A staged tile's copy takes long, and must free its staging before this thread takes more. */
    Assembler *only = tile->is_staged ? tile : NULL;
    if (!only) {
        TAILQ_INSERT_TAIL(&queue->finished, tile, link);
        if (queue->has_reporter) return;
        queue->has_reporter = true;
    }
    pthread_mutex_unlock(&queue->mutex);
    report(queue, worker, only, on_finished);
    pthread_mutex_lock(&queue->mutex);
}

static PyObject *TileQueue_serve(TileQueue *self, PyObject *args) {
    double linger_s;
    PyObject *on_finished;
    if (!PyArg_ParseTuple(args, "dO", &linger_s, &on_finished)) return NULL;
    Worker worker = {.thread = PyEval_SaveThread()};
    Sleeper sleeper;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&sleeper.wakeup, &attributes);
    pthread_condattr_destroy(&attributes);

    pthread_mutex_lock(&self->mutex);
    for (bool may_sleep = linger_s > 0;;) {
        Assembler *tile = join_tile(self);
        if (tile) work_on(self, &worker, tile, on_finished);
        else if (self->is_closed || !may_sleep) break;
        else may_sleep = sleep_until_woken(self, &sleeper, linger_s);
    }
    self->thread_count--;
    pthread_mutex_unlock(&self->mutex);

    pthread_cond_destroy(&sleeper.wakeup);
    free_worker(&worker);
    PyEval_RestoreThread(worker.thread);
    Py_RETURN_NONE;
}

static PyObject *TileQueue_add(TileQueue *self, PyObject *args) {
    Assembler *tile;
    int wanted;
    if (!PyArg_ParseTuple(args, "O!i", assembler_type, &tile, &wanted)) return NULL;
    if (tile->is_added) return PyErr_Format(PyExc_ValueError, "the tile is in a queue already");
    tile->is_added = true;
    Py_INCREF((PyObject *)tile);
    pthread_mutex_lock(&self->mutex);
    TAILQ_INSERT_TAIL(&self->waiting, tile, link);
    for (; wanted && !LIST_EMPTY(&self->sleepers); wanted--) wake_first(self);
    const int room = self->max_threads - self->thread_count;
    const int started = wanted < room ? wanted : room;
    self->thread_count += started;
    pthread_mutex_unlock(&self->mutex);
    return PyLong_FromLong(started);
}

static PyObject *TileQueue_remove(TileQueue *self, PyObject *wanted) {
    Assembler *tile;
    pthread_mutex_lock(&self->mutex);
    TAILQ_FOREACH(tile, &self->waiting, link)
        if ((PyObject *)tile == wanted) break;
    if (tile) TAILQ_REMOVE(&self->waiting, tile, link);
    pthread_mutex_unlock(&self->mutex);
    if (!tile) Py_RETURN_FALSE;
    tile->is_added = false;
    Py_DECREF(tile);
    Py_RETURN_TRUE;
}

static PyObject *TileQueue_close(TileQueue *self, PyObject *Py_UNUSED(args)) {
    pthread_mutex_lock(&self->mutex);
    self->is_closed = true;
    while (!LIST_EMPTY(&self->sleepers)) wake_first(self);
    pthread_mutex_unlock(&self->mutex);
    Py_RETURN_NONE;
}

static PyObject *TileQueue_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int max_threads;
    if (!PyArg_ParseTuple(args, "i", &max_threads)) return NULL;
    TileQueue *self = (TileQueue *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->max_threads = max_threads;
    pthread_mutex_init(&self->mutex, NULL);
    TAILQ_INIT(&self->waiting);
    TAILQ_INIT(&self->running);
    TAILQ_INIT(&self->finished);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    METHOD("add", TileQueue_add, METH_VARARGS),
    METHOD("remove", TileQueue_remove, METH_O),
    METHOD("serve", TileQueue_serve, METH_VARARGS),
    METHOD("close", TileQueue_close, METH_NOARGS),
    {0},
};
/* Each thread holds the queue until its lists are empty, so a queue that is freed owns nothing. */
static PyType_Slot slots[] = {
    {Py_tp_new, TileQueue_new},
    {Py_tp_dealloc, free_object},
    {Py_tp_methods, methods},
    {0},
};

bool add_queue(PyObject *module) {
    return add_type(module, MODULE ".TileQueue", sizeof(TileQueue), slots);
}
