/* A crowd of faults on cached pages is more than one thread can hand out. So the desk lends each
 * clerk some rows of boxes, which the clerk watches and answers by itself. It gives them back when
 * the crowd has gone, or at the first ask that is anything but a read of a cached page. */
#define _GNU_SOURCE
#include "desk.h"

enum {
    PATIENCE_NS = 50000,
    REST_NS = 10000000, /* after a miss, since more are likely */
};

typedef enum { NO_ASK, ANSWERED, LEFT_TO_THE_DESK } Outcome;

static Outcome attend_to(Clerk *clerk, size_t box) {
    Desk *desk = clerk->desk;
    gpuio_word ask = desk_ask_in(desk, box);
    if (ask == desk->taken[box]) return NO_ASK;
    ssize_t bytes = desk_bytes_of(desk, ask);
    if (!bytes || ask & GPUIO_WRITE ||
        file_read_without_waiting(&clerk->file, desk->mail->pages[box], bytes, desk_offset_of(desk, ask)) != bytes)
        return LEFT_TO_THE_DESK;
    clerk->read.pages += 1;
    clerk->read.bytes += bytes;
    desk_answer(desk, box, desk->taken[box] = ask, true);
    return ANSWERED;
}

static void attend_to_the_crowd(Clerk *clerk) {
    Desk *desk = clerk->desk;
    for (uint64_t busy_ns = now_ns(); !desk->closing && !desk->status;) {
        bool was_busy = false;
        for (size_t box = clerk->first_box; box < clerk->end_box; box++) {
            Outcome outcome = attend_to(clerk, box);
            was_busy |= outcome == ANSWERED;
            if (outcome != LEFT_TO_THE_DESK) continue;
            desk->clerks_rest_until_ns = now_ns() + REST_NS;
            return;
        }
        if (was_busy) busy_ns = now_ns();
        else if (now_ns() - busy_ns > PATIENCE_NS) return;
    }
}

static void *work(void *argument) {
    Clerk *clerk = argument;
    Desk *desk = clerk->desk;
    settle_in_thread("gpuio-clerk");
    while (!desk->closing) {
        if (sem_wait(&clerk->called)) continue;
        attend_to_the_crowd(clerk);
        desk->lent_rows &= ~clerk->rows;
    }
    return NULL;
}

static bool hire(Desk *desk, File *file, size_t number, size_t count) {
    Clerk *clerk = &desk->clerks[number];
    size_t first = ROWS * number / count, end = ROWS * (number + 1) / count;
    clerk->desk = desk;
    clerk->first_box = first * ROW_BOXES, clerk->end_box = end * ROW_BOXES;
    clerk->rows = UINT64_MAX >> (ROWS - (end - first)) << first;
    if (!file_open_again(&clerk->file, file)) return false;
    sem_init(&clerk->called, 0, 0);
    if (!start_thread(&clerk->thread, work, clerk)) return true;
    file_close(&clerk->file);
    return false;
}

void clerks_call(Desk *desk, File *file, size_t count) {
    if (now_ns() < desk->clerks_rest_until_ns) return;
    while (desk->hired < count && hire(desk, file, desk->hired, count)) desk->hired++;
    if (desk->hired < count) desk->clerks_rest_until_ns = now_ns() + REST_NS;
    for (Clerk *clerk = desk->clerks; clerk < desk->clerks + desk->hired; clerk++)
        if (!(desk->lent_rows & clerk->rows)) {
            desk->lent_rows |= clerk->rows;
            sem_post(&clerk->called);
        }
}

void clerks_dismiss(Desk *desk) {
    for (size_t i = 0; i < desk->hired; i++) sem_post(&desk->clerks[i].called);
    for (size_t i = 0; i < desk->hired; i++) {
        pthread_join(desk->clerks[i].thread, NULL);
        file_close(&desk->clerks[i].file);
    }
}
