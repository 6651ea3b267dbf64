// Following the application into a container, where this library's path does not exist.
//
// In the runtime's process we open our own file and name that descriptor in LD_PRELOAD. The first
// process inside pins the name to its pid, so that children which close descriptors find it too.

static const char SELF[] = "/proc/self/fd/";
enum { HIGH_DESCRIPTOR = 600 }; // clear of those that scripts name

static char *append_number(char *text, int number) {
    if (number >= 10) text = append_number(text, number / 10);
    *text++ = '0' + number % 10, *text = 0;
    return text;
}

// Ours is the first entry. A null `path` removes it.
static void rename_library(const char *preload, const char *path) {
    const char *others = strchr(preload, ':') ? strchr(preload, ':') : "";
    char value[(path ? strlen(path) : 0) + strlen(others) + 1];
    strcpy(stpcpy(value, path ? path : ""), others);
    const char *nvtx = getenv("NVTX_INJECTION64_PATH");
    if (path && nvtx && !strncmp(nvtx, preload, strlen(nvtx))) setenv("NVTX_INJECTION64_PATH", path, 1);
    setenv("LD_PRELOAD", value, 1);
}

static bool is_among(const char *word, const char *const *words) {
    while (*words && strcmp(word, *words)) words++;
    return *words;
}

static bool is_runtime(const char *name) {
    return is_among(name, (const char *[]){"apptainer", "singularity", "bwrap", "ch-run", NULL});
}

static bool will_have_proc(const char *name, char **words) {
    for (; *words; words++)
        if (is_among(*words, (const char *[]){"--proc", "/proc", "/", NULL})) return true;
    return strcmp(name, "bwrap");
}

// Only glibc passes arguments to constructors, and only it has __register_atfork.
extern int __register_atfork(void *, void *, void (*)(void), void *) __attribute__((weak));

__attribute__((constructor)) static void follow_into_containers(int count, char **words) {
    const char *preload = getenv("LD_PRELOAD"), *settings = getenv(VARIABLE);
    if (!preload || !settings || !__register_atfork || count < 1) return;
    char path[64];
    size_t length = strcspn(preload, ":");
    bool is_named_by_descriptor = !strncmp(preload, SELF, sizeof SELF - 1) && length < 24;
    const char *name = strrchr(words[0], '/') ? strrchr(words[0], '/') + 1 : words[0];
    if (is_runtime(name) && !is_named_by_descriptor) {
        int low = open(strndupa(preload, length), O_RDONLY), high = fcntl(low, F_DUPFD, HIGH_DESCRIPTOR);
        close(low);
        bool can_follow = high >= 0 && will_have_proc(name, words);
        if (can_follow) append_number(stpcpy(path, SELF), high);
        rename_library(preload, can_follow ? path : NULL);
    } else if (is_named_by_descriptor && !is_runtime(name) && strncmp(program_invocation_name, "Apptainer", 9)) {
        const char *descriptor = strndupa(preload + sizeof "/proc/self" - 1, length - (sizeof "/proc/self" - 1));
        ssize_t size = readlink("/proc/self", stpcpy(path, "/proc/"), 16);
        if (size > 0) strcpy(path + sizeof "/proc/" - 1 + size, descriptor), rename_library(preload, path);
    }
}
