/* Usage: host CASE [ARGUMENT]. Each case is a program that embeds gpuio, and prints what its test
 * checks. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <gpuio.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(holds)                                                                             \
    ((holds) ? (void)0 : (printf("line %d: %s: %s\n", __LINE__, #holds, gpuio_last_error()), exit(1)))

enum { THREADS = 8, ROUNDS = 100, BYTES = 5000 };
static const char *argument;
static gpuio_context_t context;
static gpuio_handle_t file;

static void init_and_open(void) { EXPECT(!gpuio_init(&context, NULL) && !gpuio_open(context, argument, &file)); }

static void expect_the_file(const char *found, size_t offset) {
    char expected[BYTES];
    FILE *plain = fopen(argument, "rb");
    EXPECT(!fseek(plain, offset, SEEK_SET) && fread(expected, BYTES, 1, plain) && !fclose(plain));
    EXPECT(!memcmp(found, expected, BYTES));
}

static void read_at(gpuio_context_t from_context, gpuio_handle_t from_file, size_t offset) {
    char found[BYTES];
    EXPECT(gpuio_read(from_context, from_file, offset, found, BYTES) == BYTES);
    expect_the_file(found, offset);
}

static void init(void) {
    gpuio_config_t config = {.size = sizeof config, .python = argument};
    int result = gpuio_init(&context, &config);
    printf("%s: %s\n", strerror(-result), gpuio_last_error());
    if (result && argument) EXPECT(!context && !gpuio_init(&context, NULL));
}

static void before_init(void) {
    EXPECT(gpuio_read(NULL, NULL, 0, NULL, 0) == -EBADF && gpuio_finalize(NULL) == -EBADF);
    puts(gpuio_last_error());
}

static void again(void) {
    for (int round = 0; round < 3; round++) {
        const gpuio_context_t old = context;
        init_and_open();
        EXPECT(gpuio_size(old, file) == -EBADF);
        read_at(context, file, round);
        EXPECT(!gpuio_finalize(context) && gpuio_finalize(context) == -EBADF);
    }
}

static void *start_and_read(void *unused) {
    gpuio_context_t own_context;
    gpuio_handle_t own_file;
    EXPECT(!gpuio_init(&own_context, NULL) && !gpuio_open(own_context, argument, &own_file));
    read_at(own_context, own_file, 1);
    EXPECT(!gpuio_finalize(own_context));
    return unused;
}

static void count(gpuio_request_t request, int64_t result, void *calls) {
    EXPECT(request && result == BYTES);
    ++*(int *)calls;
}

static void *read_shared_file(void *number) {
    char found[BYTES], name[32];
    gpuio_handle_t none;
    sprintf(name, "missing-%zu", (size_t)number);
    for (int round = 0, calls = 0; round < ROUNDS; round++) {
        const size_t offset = (size_t)number * 100003 + round * 977;
        const gpuio_options_t options = {.size = sizeof options, .callback = count, .user_data = &calls};
        gpuio_request_t request;
        EXPECT(gpuio_open(context, name, &none) == -ENOENT);
        EXPECT(!gpuio_read_async(context, file, offset, found, BYTES, &options, &request));
        read_at(context, file, offset + 1);
        EXPECT(gpuio_wait(request) == BYTES && calls == round + 1 && strstr(gpuio_last_error(), name));
        expect_the_file(found, offset);
    }
    return NULL;
}

static void on_threads(void *(*work)(void *)) {
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++) EXPECT(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (size_t i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void threads(void) {
    on_threads(start_and_read); /* Afterwards, the thread that started Python is gone. */
    init_and_open();
    on_threads(read_shared_file);
    EXPECT(!gpuio_finalize(context));
}

static void *read_and_report(void *unused) {
    char found[BYTES];
    gpuio_request_t request;
    gpuio_route_t route = {.size = sizeof route};
    init_and_open();
    EXPECT(!gpuio_read_async(context, file, 7, found, BYTES, NULL, &request));
    EXPECT(!gpuio_route(request, &route) && gpuio_wait(request) == BYTES && !gpuio_finalize(context));
    EXPECT(fwrite(found, BYTES, 1, fopen("found", "wb")));
    puts(route.transport);
    return unused;
}

static void small_stack(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    EXPECT(!pthread_attr_setstacksize(&attributes, atoi(getenv("STACK_BYTES"))));
    EXPECT(!pthread_create(&thread, &attributes, read_and_report, NULL) && !pthread_join(thread, NULL));
}

static void *init_with_a_cancel_pending(void *unused) {
    int state;
    pthread_cancel(pthread_self());
    const int result = gpuio_init(&context, NULL);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    EXPECT(!result && state == PTHREAD_CANCEL_ENABLE);
    return unused;
}

static void cancelled(void) {
    pthread_t thread;
    void *outcome;
    EXPECT(!pthread_create(&thread, NULL, init_with_a_cancel_pending, NULL));
    EXPECT(!pthread_join(thread, &outcome) && outcome != PTHREAD_CANCELED);
    EXPECT(!gpuio_finalize(context));
}

static void ignore(int number) { (void)number; }

static void describe_the_process(char *text) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, NULL, &action);
        text += sprintf(text, "%zx %d,", (size_t)action.sa_handler, sigismember(&blocked, number));
    }
    strcpy(text, setlocale(LC_ALL, NULL));
}

static void signals(void) {
    char before[4096], after[4096], byte;
    signal(SIGINT, SIG_DFL), signal(SIGTERM, ignore), signal(SIGCHLD, SIG_IGN);
    describe_the_process(before);
    init_and_open();
    EXPECT(gpuio_read(context, file, 0, &byte, 1) == 1);
    describe_the_process(after);
    EXPECT(!strcmp(before, after));
    raise(SIGINT);
}

static void variable(void) {
    EXPECT(!gpuio_init(&context, NULL));
    puts(getenv(argument));
}

static void expect_sigterm_blocked(gpuio_request_t request, int64_t result, void *unused) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    EXPECT(request && result == 1 && !unused && sigismember(&blocked, SIGTERM));
}

static void masks(void) {
    char byte;
    const gpuio_options_t options = {.size = sizeof options, .callback = expect_sigterm_blocked};
    gpuio_request_t request;
    init_and_open();
    EXPECT(!gpuio_read_async(context, file, 0, &byte, 1, &options, &request) && gpuio_wait(request) == 1);
}

static void daemonic(void) {
    close(0), close(1), close(2);
    again();
}

static void folder_as_input(void) {
    EXPECT(freopen("/", "r", stdin) && gpuio_init(&context, NULL) == -EISDIR);
}

static void too_large(void) {
    static char bytes[1 << 20];
    init_and_open();
    EXPECT(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096}));
    EXPECT(gpuio_write(context, file, 0, bytes, sizeof bytes) == -EFBIG);
    EXPECT(gpuio_create(context, "large", sizeof bytes, 0, &file) == -EFBIG);
}

static void dead_server(void) {
    static char bytes[64 << 20];
    const pid_t server = atoi(getenv("PID"));
    EXPECT(server > 1);
    signal(SIGPIPE, SIG_DFL);
    init_and_open();
    EXPECT(gpuio_write(context, file, 0, bytes, sizeof bytes) > 0 && !kill(server, SIGKILL));
    for (int failures = 0; failures < 3;) failures += gpuio_write(context, file, 0, bytes, sizeof bytes) < 0;
}

static void forked(void) {
    int status;
    init_and_open();
    if (!fork()) {
        EXPECT(gpuio_size(context, file) == -ESHUTDOWN && gpuio_init(&context, NULL) == -ESHUTDOWN);
        puts(gpuio_last_error());
        exit(0);
    }
    EXPECT(wait(&status) && !status);
    read_at(context, file, 0);
}

static void left_open(void) {
    static char bytes[9 << 20];
    init_and_open();
    for (int i = 0; i < 50; i++) EXPECT(!gpuio_read_async(context, file, 0, bytes, sizeof bytes, NULL, NULL));
}

static void *read_until_shutdown(void *unused) {
    char byte;
    while (gpuio_read(context, file, 0, &byte, 1) != -ESHUTDOWN) {}
    return unused ? unused : &context;
}

static void with_python(void) {
    char before[4096], after[4096];
    void *python = dlopen(getenv("LIBPYTHON"), RTLD_NOW | RTLD_GLOBAL), *returned;
    void (*start)(int), (*end)(void);
    int (*run)(const char *);
    *(void **)&start = dlsym(python, "Py_InitializeEx"), *(void **)&end = dlsym(python, "Py_Finalize");
    *(void **)&run = dlsym(python, "PyRun_SimpleString");
    signal(SIGINT, SIG_DFL);
    start(0);
    describe_the_process(before);
    init_and_open(); /* This thread holds the GIL. */
    read_at(context, file, 0);
    describe_the_process(after);
    EXPECT(!strcmp(before, after));

    pthread_t reader;
    EXPECT(!pthread_create(&reader, NULL, read_until_shutdown, NULL));
    EXPECT(!run("import sys, time; time.sleep(0.05); print('gpuio' in sys.modules, flush=True)"));
    end();
    EXPECT(!pthread_join(reader, &returned) && returned && gpuio_size(context, file) == -ESHUTDOWN);
    puts(gpuio_last_error());
}

int main(int count, char **arguments) {
    argument = count > 2 ? arguments[2] : NULL;
#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0;
    CASE(init) CASE(before_init) CASE(again) CASE(threads) CASE(signals) CASE(too_large)
    CASE(dead_server) CASE(forked) CASE(left_open) CASE(with_python) CASE(masks) CASE(daemonic)
    CASE(folder_as_input) CASE(small_stack) CASE(variable) CASE(cancelled)
    return 2;
}
