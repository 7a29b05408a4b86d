#define _GNU_SOURCE
#include "desk.h"

#include <errno.h>
#include <stdlib.h>

enum {
    ASKS_PER_JOB = GPUIO_BOXES / MAX_ERRANDS,
    SPIN_NS = 2000000, /* a GPU cannot wake a thread, and a kernel's faults come in bursts */
    LONGEST_NAP_NS = 250000,
    IDLE_NS_PER_NAP_NS = 256,
};

Desk *desk_open(struct gpuio_mail *mail, uint64_t offset, uint64_t bytes, bool writable) {
    Desk *desk = calloc(1, sizeof *desk);
    if (desk) desk->mail = mail, desk->offset = offset, desk->bytes = bytes, desk->writable = writable;
    return desk;
}

void desk_refuse(Desk *desk, int status) {
    atomic_compare_exchange_strong(&desk->status, &(int){0}, status);
}

void errand_settle(Errand *errand, int status) {
    errand->job.status = status, errand->job.eof = -1;
    errand->is_back = true;
}

static int64_t bytes_in(const Errand *errand) {
    return errand->piece_count ? errand->ends[errand->piece_count - 1] : 0;
}

static bool answer_what_is_back(Desk *desk) {
    size_t was_out = desk->out;
    for (size_t seen = 0, i = 0; seen < was_out; i++) {
        Errand *errand = &desk->errands[i];
        seen += errand->is_out;
        if (!errand->is_out || !errand->is_back) continue;
        int status = errand->job.status ? errand->job.status : errand->job.eof >= 0 ? ERANGE : 0;
        if (status) desk_refuse(desk, status);
        else (errand->write ? &desk->written : &desk->read)->bytes += bytes_in(errand);
        if (!status && !errand->write) desk->read.pages += errand->ask_count;
        for (size_t ask = 0; ask < errand->ask_count; ask++)
            desk_answer(desk, errand->boxes[ask], errand->asks[ask], !status);
        errand->is_out = errand->is_back = false;
        desk->out--;
    }
    return desk->out < was_out;
}

static void add_piece(Errand *errand, uint64_t offset, char *memory, uint64_t bytes) {
    size_t i = errand->piece_count;
    errand->offsets[i] = offset, errand->addresses[i] = (int64_t)memory;
    errand->ends[i] = bytes_in(errand) + bytes;
    errand->piece_count++;
}

/* The first byte from `at` on whose bit is not that of `skipped`. */
static size_t skip(const gpuio_word *mask, size_t at, size_t limit, gpuio_word skipped) {
    for (gpuio_word rest; at < limit; at += 64 - at % 64)
        if ((rest = (mask[at / 64] ^ skipped) >> at % 64)) return MIN(at + __builtin_ctzll(rest), limit);
    return limit;
}

/* Of a page, only what was stored is written, so that other writers lose nothing. */
static bool add_ask(Desk *desk, Errand *errand, size_t box, gpuio_word ask) {
    uint64_t offset = desk_offset_of(desk, ask);
    size_t bytes = desk_bytes_of(desk, ask), pieces_before = errand->piece_count;
    if (!bytes || (errand->write && !desk->writable)) return false;
    char *page = desk->mail->pages[box];
    const gpuio_word *mask = desk->mail->masks[box];
    if (!errand->write) add_piece(errand, offset, page, bytes);
    for (size_t first, end = 0; errand->write && (first = skip(mask, end, bytes, 0)) < bytes; end++) {
        end = skip(mask, first + 1, bytes, ~0ull);
        add_piece(errand, offset + first, page + first, end - first);
    }
    if (errand->piece_count == pieces_before) return false;
    errand->asks[errand->ask_count] = ask;
    errand->boxes[errand->ask_count++] = box;
    return true;
}

/* Goes on from where it left off, so that no box is passed over for ever. */
static bool gather(Desk *desk, Errand *errand, size_t most_asks) {
    errand->ask_count = errand->piece_count = 0;
    uint64_t lent_rows = desk->lent_rows;
    for (size_t step = 0, first = desk->next_box; step < GPUIO_BOXES; step++) {
        size_t box = (first + step) % GPUIO_BOXES;
        if (lent_rows >> box / ROW_BOXES & 1) continue;
        gpuio_word ask = desk_ask_in(desk, box);
        bool write = ask & GPUIO_WRITE;
        if (ask == desk->taken[box] || (errand->ask_count && write != errand->write)) continue;
        desk->taken[box] = ask, desk->next_box = box + 1, errand->write = write;
        if (desk->status || !add_ask(desk, errand, box, ask)) {
            desk_refuse(desk, EFAULT);
            desk_answer(desk, box, ask, false);
        }
        if (errand->ask_count == most_asks || errand->piece_count > MAX_RUNS_IN_A_PAGE) break;
    }
    return errand->ask_count;
}

Errand *desk_next(Desk *desk, size_t most_out, size_t most_asks) {
    for (uint64_t busy_ns = now_ns();;) {
        if (answer_what_is_back(desk) || desk->lent_rows) busy_ns = now_ns();
        if (desk->closing && !desk->out) return NULL;
        Errand *errand = desk->errands;
        while (desk->out < most_out && errand->is_out) errand++;
        if (!desk->closing && desk->out < most_out && gather(desk, errand, most_asks)) {
            if (errand->write) desk->written.pages += errand->ask_count;
            errand->is_out = true;
            desk->out++;
            return errand;
        }
        uint64_t idle_ns = now_ns() - busy_ns;
        if (idle_ns > SPIN_NS) nap(MIN(idle_ns / IDLE_NS_PER_NAP_NS, LONGEST_NAP_NS));
    }
}

static bool may_be_cached(const Errand *errand, const File *file) {
    return !errand->write && file->local && !is_direct(file);
}

/* Threads that read by one descriptor slow each other down. */
static File *file_for(Errand *errand, File *file) {
    if (!may_be_cached(errand, file)) return file;
    if (!errand->own_file.local) file_open_again(&errand->own_file, file);
    return errand->own_file.fd >= 0 ? &errand->own_file : file;
}

/* Waking a worker takes longer than reading one page from the page cache. */
static bool read_at_once(Desk *desk, Errand *errand, File *file) {
    return desk->out == 1 && errand->ask_count == 1 && may_be_cached(errand, file) &&
           file_read_cached(file, (void *)errand->addresses[0], errand->ends[0], errand->offsets[0]);
}

void desk_serve(Desk *desk, Pool *pool, File *file) {
    settle_in_thread("gpuio-faults");
    size_t most_out = MIN(2 * pool->bulk_limit, MAX_ERRANDS); /* so that each worker finds its next */
    for (Errand *errand; (errand = desk_next(desk, most_out, ASKS_PER_JOB));) {
        if (read_at_once(desk, errand, file)) {
            errand_settle(errand, 0);
            continue;
        }
        errand->job = (Job){
            .file = file_for(errand, file), .write = errand->write, .urgent = true, .socket = -1,
            .offsets = errand->offsets, .addresses = errand->addresses, .ends = errand->ends,
            .piece_count = errand->piece_count, .end = bytes_in(errand), .is_back = &errand->is_back,
        };
        int status = pool_submit(pool, &errand->job);
        if (status) errand_settle(errand, status);
        if (errand->ask_count == ASKS_PER_JOB && may_be_cached(errand, file))
            clerks_call(desk, file, MIN(pool->bulk_limit, MAX_CLERKS));
    }
    clerks_dismiss(desk);
    for (Errand *errand = desk->errands; errand < desk->errands + MAX_ERRANDS; errand++)
        if (errand->own_file.local) file_close(&errand->own_file);
}
