/* Opens, moves and closes the members of a file set. file_set.h has the model. */
#define _GNU_SOURCE
#include "file_set.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* A worker takes a batch's members one after another, and each may wait for the disk. So small
 * files are spread among the workers, and a job that is stopped ends soon. */
enum { MAX_BATCH_MEMBERS = 8 };

FileSet *file_set_new(const char *paths, const int64_t *sizes, size_t count, unsigned window_bits,
                      SetMode mode) {
    FileSet *set = malloc(sizeof *set + count * sizeof(SetMember));
    if (!set) return NULL;
    *set = (FileSet){.mode = mode, .window_bits = window_bits, .count = count};
    mutex_init_adaptive(&set->mutex);
    pthread_cond_init(&set->opened, NULL);
    for (size_t i = 0; i < count; i++, paths += strlen(paths) + 1)
        set->members[i] = (SetMember){.path = paths, .bytes_left = sizes[i]};
    return set;
}

static int close_and_free(File *file) {
    int status = file_close(file);
    free(file);
    return status;
}

void file_set_free(FileSet *set) {
    for (SetMember *member = set->members; set->open_count; member++) {
        if (!member->file) continue;
        close_and_free(member->file);
        set->open_count--;
    }
    pthread_cond_destroy(&set->opened);
    pthread_mutex_destroy(&set->mutex);
    free(set);
}

/* Open a file that has no name yet, in the folder of a path. Return a status. */
static int open_nameless(File *file, const char *path) {
    char *folder = strndup(path, strrchr(path, '/') - path + 1);
    int status = folder ? file_open(file, folder, O_TMPFILE | O_WRONLY, 0666, false) : ENOMEM;
    free(folder);
    return status;
}

/* Open or create a member's file, and return a status. A symlink is not followed, because it may
 * lead to another mount, which must not hold up this mount's workers if it hangs. */
static int open_member(SetMode mode, SetMember *member, File *file) {
    struct stat found;
    int flags = (mode == SET_READ ? O_RDONLY : O_WRONLY) | O_NOFOLLOW;
    int status = mode != SET_CREATE            ? file_open(file, member->path, flags, 0, false)
                 : lstat(member->path, &found) ? errno
                                               : EEXIST;
    member->is_new = status == ENOENT && mode != SET_READ;
    if (member->is_new) return open_nameless(file, member->path);
    if (!status) {
        member->device = file->stat.st_dev;
        member->inode = file->stat.st_ino;
    }
    return status;
}

/* Open a member unless that has been tried, and return its state. */
static MemberState ensure_open(FileSet *set, SetMember *member) {
    pthread_mutex_lock(&set->mutex);
    while (member->state == MEMBER_OPENING) pthread_cond_wait(&set->opened, &set->mutex);
    if (member->state == MEMBER_WAITING) {
        member->state = MEMBER_OPENING;
        pthread_mutex_unlock(&set->mutex);
        File *file = malloc(sizeof *file);
        if (file) *file = CLOSED_FILE;
        int status = file ? open_member(set->mode, member, file) : ENOMEM;
        if (status) free(file);
        pthread_mutex_lock(&set->mutex);
        member->file = status ? NULL : file;
        member->state = !status ? MEMBER_OPEN : status == ELOOP ? MEMBER_SKIPPED : MEMBER_FAILED;
        set->open_count += !status;
        pthread_cond_broadcast(&set->opened);
    }
    MemberState state = member->state;
    pthread_mutex_unlock(&set->mutex);
    return state;
}

/* Count bytes of a member as moved. After its last, give a new file its name, and close it. */
static void count_moved(FileSet *set, SetMember *member, uint64_t bytes) {
    pthread_mutex_lock(&set->mutex);
    bool is_last = !(member->bytes_left -= bytes);
    pthread_mutex_unlock(&set->mutex);
    if (!is_last) return;

    int link_status = member->is_new ? file_link(member->file, member->path) : 0;
    int close_status = close_and_free(member->file);
    pthread_mutex_lock(&set->mutex);
    member->file = NULL;
    member->state = link_status || close_status ? MEMBER_SKIPPED : MEMBER_FINISHED;
    set->open_count--;
    pthread_mutex_unlock(&set->mutex);
}

/* Move pieces of one open member, as a batch of an ordinary job on its file. A piece that fails
 * counts as short, so the member never reaches its last byte. */
static void transfer_member(Worker *worker, FileSet *set, SetMember *member, Piece *pieces,
                            size_t count) {
    Job job = {.file = member->file, .write = set->mode != SET_READ};
    Batch batch;
    memset(&batch, 0, offsetof(Batch, pieces)); /* The pieces are too many to clear each time. */
    batch.write = job.write;
    batch.count = count;
    for (size_t i = 0; i < count; i++) {
        batch.pieces[i] = pieces[i];
        batch.pieces[i].job = &job;
        batch.pieces[i].file = member->file;
        batch.pieces[i].offset &= (UINT64_C(1) << set->window_bits) - 1;
    }
    file_transfer(worker, &batch);

    uint64_t moved = 0;
    for (size_t i = 0; i < count; i++)
        moved += pieces[i].done = batch.pieces[i].status ? 0 : batch.pieces[i].done;
    if (moved) count_moved(set, member, moved);
}

static void skip(const Batch *batch, Piece *pieces, size_t count) {
    for (Piece *piece = pieces; piece < pieces + count; piece++) {
        piece->done = piece->bytes;
        /* The slot will be copied to the GPU, and must not show another request's bytes there. */
        if (batch->staging && !batch->write) memset(piece->memory, 0, piece->bytes);
    }
}

void file_set_transfer(Worker *worker, Batch *batch) {
    FileSet *set = batch->pieces[0].job->file->set;
    for (size_t start = 0, end; start < batch->count; start = end) {
        Piece *first = &batch->pieces[start];
        uint64_t index = first->offset >> set->window_bits;
        for (end = start + 1; end < batch->count; end++)
            if (batch->pieces[end].offset >> set->window_bits != index) break;
        if (index >= set->count) return;

        SetMember *member = &set->members[index];
        MemberState state = ensure_open(set, member);
        if (state == MEMBER_OPEN) transfer_member(worker, set, member, first, end - start);
        else if (state == MEMBER_SKIPPED) skip(batch, first, end - start);
    }
}

bool file_set_fills(const Batch *batch) {
    const Piece *first = &batch->pieces[0], *last = &batch->pieces[batch->count - 1];
    unsigned bits = first->job->file->set->window_bits;
    return (last->offset >> bits) - (first->offset >> bits) + 1 >= MAX_BATCH_MEMBERS;
}
