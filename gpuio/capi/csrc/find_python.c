/* Finds the Python that gpuio is installed for, and its shared library. */
#include "capi.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define ANSWER_MARKER "\ngpuio:"

/* This script runs in a child process, with the program's own environment variables. If Python
 * cannot start with those, we learn that here, and not from Py_InitializeEx, which would abort. */
static char QUERY_SCRIPT[] =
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

/* This runs at load time, because the loader's name for this library may be relative to a folder
 * that the program will leave. */
__attribute__((constructor)) static void find_library(void) {
    Dl_info info;
    if (!dladdr(library, &info) || !realpath(info.dli_fname, library)) *library = 0;
}

/* Removes the last `count` components of a path. */
static void strip_components(char *path, int count) {
    for (char *slash; count-- && (slash = strrchr(path, '/'));) *slash = 0;
}

void find_root(char root[PATH_MAX]) { strip_components(strcpy(root, library), 3); }

/* Formats a path, and returns whether it names an executable file. */
static bool format_executable(char path[PATH_MAX], const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return length < PATH_MAX && !access(path, X_OK);
}

/* A build in the source tree records its interpreter in interpreter.txt. */
static bool find_recorded_python(const char *root, char executable[PATH_MAX]) {
    char text[PATH_MAX + 32];
    snprintf(text, sizeof text, "%s/gpuio/capi/interpreter.txt", root);
    FILE *note = fopen(text, "re");
    if (!note) return false;
    text[fread(text, 1, PATH_MAX, note)] = 0;
    fclose(note);
    return format_executable(executable, "%s", text);
}

/* Sets `executable` to the path of the likeliest Python, or to a name to look for in PATH. */
static void guess_executable(char executable[PATH_MAX]) {
    char prefix[PATH_MAX], name[NAME_MAX + 1] = "python3";
    find_root(prefix);
    if (find_recorded_python(prefix, executable)) return;
    strip_components(prefix, 1); /* The package is in PREFIX/lib/python3.N/site-packages. */
    const char *last = strrchr(prefix, '/');
    if (last && !strncmp(last, "/python3", 8)) {
        snprintf(name, sizeof name, "%.*s", NAME_MAX, last + 1);
        strip_components(prefix, 2);
        if (format_executable(executable, "%s/bin/%s", prefix, name)) return;
        /* A package in ~/.local, or in Debian's /usr/local, belongs to the system's Python. */
        if (format_executable(executable, "/usr/bin/%s", name)) return;
    }
    strcpy(executable, name);
}

/* Runs QUERY_SCRIPT, and keeps the end of its output and errors. Returns an errno if the executable
 * cannot be started. */
static int run_query(const char *executable, char *output, size_t size) {
    int pipe_fds[2];
    if (pipe2(pipe_fds, O_CLOEXEC)) return errno;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, pipe_fds[1], STDERR_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    pid_t child;
    char *arguments[] = {(char *)executable, "-c", QUERY_SCRIPT, NULL};
    int code = posix_spawnp(&child, executable, &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(pipe_fds[1]);

    size_t length = 0;
    for (ssize_t count; (count = read(pipe_fds[0], output + length, size - 1 - length));) {
        if (count < 0 && errno != EINTR) break;
        if (count > 0) length += count;
        if (length == size - 1) memmove(output, output + size / 2, length -= size / 2);
    }
    output[length] = 0;
    close(pipe_fds[0]);
    while (!code && waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
    return code;
}

static const char *error_line_in(char *output) {
    char *fatal = strstr(output, "Fatal Python error"), *end = output + strlen(output);
    if (fatal) return strsep(&fatal, "\n");
    while (end > output && end[-1] == '\n') *--end = 0;
    char *last = strrchr(output, '\n');
    return last ? last + 1 : *output ? output : "it said nothing";
}

static bool take_line(char **text, char *line, size_t size) {
    const char *found = strsep(text, "\n");
    return *text && (size_t)snprintf(line, size, "%s", found) < size;
}

int find_python(const char *chosen, PythonInfo *found) {
    static char output[8 * PATH_MAX]; /* The caller's lock guards this. */
    char guessed[PATH_MAX];
    if (!chosen || !*chosen) chosen = secure_getenv("GPUIO_PYTHON");
    if (!chosen || !*chosen) guess_executable(guessed), chosen = guessed;
    int code = run_query(chosen, output, sizeof output);
    if (code)
        return fail(code, "%s cannot be run (%s): name gpuio's Python in config.python or GPUIO_PYTHON",
                    chosen, strerror(code));
    char *answer = strstr(output, ANSWER_MARKER);
    if (answer) answer += strlen(ANSWER_MARKER);
    if (answer && take_line(&answer, found->version, sizeof found->version) &&
        take_line(&answer, found->executable, PATH_MAX) &&
        take_line(&answer, found->library, PATH_MAX))
        return 0;
    return fail(ENOEXEC, "%s does not start as a Python for gpuio: %s%s", chosen,
                error_line_in(output), getenv("PYTHONHOME") ? " (PYTHONHOME is set)" : "");
}
