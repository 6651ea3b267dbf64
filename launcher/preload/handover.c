// Making shared memory, and handing it to the wrapper. Nothing here waits for anybody, and no
// descriptor stays open in the application.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static struct sockaddr_un wrapper_address, bell_address;

static socklen_t length_of(const struct sockaddr_un *address) {
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1);
}

// Returns what follows the socket's name in our variable, or NULL outside distprof.
static const char *find_wrapper(void) {
    const char *name = getenv(VARIABLE), *rest = name ? strchr(name, ' ') : NULL;
    if (!rest || rest - name > 64) return NULL;
    wrapper_address.sun_family = AF_UNIX;
    memcpy(wrapper_address.sun_path + 1, name, rest - name);
    bell_address = wrapper_address;
    memcpy(bell_address.sun_path + 1 + (rest - name), BELL, sizeof BELL);
    return rest + 1;
}

static bool send_to_wrapper(int memory) {
    int end = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct ucred peer;
    socklen_t size = sizeof peer;
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof memory)];
    } control = {{CMSG_LEN(sizeof memory), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &memory, sizeof memory);
    struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    bool is_sent = connect(end, (void *)&wrapper_address, length_of(&wrapper_address)) == 0 &&
                   getsockopt(end, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
                   peer.uid == geteuid() && sendmsg(end, &message, MSG_NOSIGNAL) == 1;
    close(end);
    return is_sent;
}

// `prepare` fills the memory in before anybody else can see it. NULL if it cannot be shared.
static void *share(size_t size, void (*prepare)(void *)) {
    struct rlimit file_size; // going past it would raise SIGXFSZ
    if (getrlimit(RLIMIT_FSIZE, &file_size) || file_size.rlim_cur < size) return NULL;
    int memory = syscall(SYS_memfd_create, "distprof", 1 /* MFD_CLOEXEC */);
    void *start = MAP_FAILED;
    if (ftruncate(memory, size) == 0)
        start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (start != MAP_FAILED) {
        madvise(start, size, MADV_DONTDUMP);
        prepare(start);
        if (!send_to_wrapper(memory)) {
            munmap(start, size);
            start = MAP_FAILED;
        }
    }
    close(memory);
    return start == MAP_FAILED ? NULL : start;
}

// False if there is no sampler, and none will come.
static RARE bool ring_bell(void) {
    int saved = errno, end = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool is_heard = sendto(end, "", 1, 0, (void *)&bell_address, length_of(&bell_address)) == 1 ||
                    errno != ECONNREFUSED;
    close(end);
    errno = saved;
    return is_heard;
}
