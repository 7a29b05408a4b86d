#include "capi.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MARK "\ngpuio:"

/* It runs with the program's own variables. So if Python cannot start with those, we hear of it here,
 * and not from Py_InitializeEx, which would abort. */
static char QUESTION[] =
    "import sys\n"
    "sys.path = [folder for folder in sys.path if folder]\n"
    "if sys.version_info < (3, 11): sys.exit('gpuio needs Python 3.11 or later')\n"
    "import os, sysconfig\n"
    "setting = lambda name: sysconfig.get_config_var(name) or ''\n"
    "folders = [sys.base_prefix + '/lib', setting('LIBDIR'), setting('LIBDIR') + '/' + setting('MULTIARCH')]\n"
    "paths = ['%s/libpython%s.so.1.0' % (folder, setting('LDVERSION')) for folder in folders]\n"
    "answers = ['%d.%d.' % sys.version_info[:2], sys.executable, next(filter(os.path.exists, paths), '')]\n"
    "os.write(1, os.fsencode('\\ngpuio:' + '\\n'.join(answers) + '\\n'))\n";

static char library[PATH_MAX];

/* Now, since the loader's name for it may be relative to a folder that the program will leave. */
__attribute__((constructor)) static void find_library(void) {
    Dl_info info;
    if (!dladdr(library, &info) || !realpath(info.dli_fname, library)) *library = 0;
}

/* Drops the last `count` names of a path. */
static void go_up(char *path, int count) {
    for (char *slash; count-- && (slash = strrchr(path, '/'));) *slash = 0;
}

void find_root(char root[PATH_MAX]) { go_up(strcpy(root, library), 3); }

static bool can_run(char path[PATH_MAX], const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return length < PATH_MAX && !access(path, X_OK);
}

/* A build in the source tree leaves a note of the interpreter that it was for. */
static bool find_by_note(const char *root, char executable[PATH_MAX]) {
    char text[PATH_MAX + 32];
    snprintf(text, sizeof text, "%s/gpuio/capi/interpreter.txt", root);
    FILE *note = fopen(text, "re");
    if (!note) return false;
    text[fread(text, 1, PATH_MAX, note)] = 0;
    fclose(note);
    return can_run(executable, "%s", text);
}

/* Its path, or a name to look for in PATH. */
static void guess(char executable[PATH_MAX]) {
    char prefix[PATH_MAX], name[NAME_MAX + 1] = "python3";
    find_root(prefix);
    if (find_by_note(prefix, executable)) return;
    go_up(prefix, 1); /* from PREFIX/lib/python3.N/site-packages */
    const char *last = strrchr(prefix, '/');
    if (last && !strncmp(last, "/python3", 8)) {
        snprintf(name, sizeof name, "%.*s", NAME_MAX, last + 1);
        go_up(prefix, 2);
        if (can_run(executable, "%s/bin/%s", prefix, name)) return;
        if (can_run(executable, "/usr/bin/%s", name)) return; /* ~/.local, or Debian's /usr/local */
    }
    strcpy(executable, name);
}

/* Keeps the end of what it prints, errors and all. Gives an errno if it cannot be started. */
static int ask(const char *executable, char *said, size_t size) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return errno;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    pid_t child;
    char *arguments[] = {(char *)executable, "-c", QUESTION, NULL};
    int code = posix_spawnp(&child, executable, &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);

    size_t length = 0;
    for (ssize_t count; (count = read(ends[0], said + length, size - 1 - length));) {
        if (count < 0 && errno != EINTR) break;
        if (count > 0) length += count;
        if (length == size - 1) memmove(said, said + size / 2, length -= size / 2);
    }
    said[length] = 0;
    close(ends[0]);
    while (!code && waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
    return code;
}

static const char *complaint_in(char *said) {
    char *fatal = strstr(said, "Fatal Python error"), *end = said + strlen(said);
    if (fatal) return strsep(&fatal, "\n");
    while (end > said && end[-1] == '\n') *--end = 0;
    char *last = strrchr(said, '\n');
    return last ? last + 1 : *said ? said : "it said nothing";
}

static bool take_line(char **text, char *line, size_t size) {
    const char *found = strsep(text, "\n");
    return *text && (size_t)snprintf(line, size, "%s", found) < size;
}

int find_environment(const char *chosen, Environment *found) {
    static char said[8 * PATH_MAX]; /* the caller holds a lock */
    char guessed[PATH_MAX];
    if (!chosen || !*chosen) chosen = secure_getenv("GPUIO_PYTHON");
    if (!chosen || !*chosen) guess(guessed), chosen = guessed;
    int code = ask(chosen, said, sizeof said);
    if (code)
        return fail(code, "%s cannot be run (%s): name gpuio's Python in config.python or GPUIO_PYTHON",
                    chosen, strerror(code));
    char *answer = strstr(said, MARK);
    if (answer) answer += strlen(MARK);
    if (answer && take_line(&answer, found->version, sizeof found->version) &&
        take_line(&answer, found->executable, PATH_MAX) && take_line(&answer, found->library, PATH_MAX))
        return 0;
    return fail(ENOEXEC, "%s does not start as a Python for gpuio: %s%s", chosen, complaint_in(said),
                getenv("PYTHONHOME") ? " (PYTHONHOME is set)" : "");
}
