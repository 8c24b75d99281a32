// Runs under QEMU, and calls kernels for the process that started it. See on_neon.py.
//
// Arguments point into that process's memory. Each page of it is fetched, to the same address, when it is first
// touched, and is sent back after the call.
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 4096
enum { FIND, CALL };
enum { RESULT, FETCH };

static char *pages[1 << 20];
static long page_count;

static void receive(void *data, long size) {
    for (long done = 0, got; done < size; done += got)
        if ((got = read(0, (char *)data + done, size - done)) <= 0) exit(0);
}

static void transmit(const void *data, long size) {
    if (write(1, data, size) != size) exit(1);
}

static void fetch(int number, siginfo_t *fault, void *context) {
    char *page = pages[page_count++] = (char *)((long)fault->si_addr & -PAGE);
    transmit((long[]){FETCH, (long)page}, 16);
    if (mmap(page, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != page) exit(1);
    receive(page, PAGE);
}

int main(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch, .sa_flags = SA_SIGINFO}, 0);
    for (;;) {
        long request[7], result;  // FIND, or CALL with a function and its arguments
        receive(request, sizeof request);
        if (request[0] == FIND) {
            char path[PAGE], name[PAGE];
            receive(path, PAGE), receive(name, PAGE);
            result = (long)dlsym(dlopen(path, RTLD_NOW), name);
        } else {
            result = ((int (*)(long, long, long, long, long))request[1])(request[2], request[3], request[4], request[5],
                                                                         request[6]);
        }
        transmit((long[]){RESULT, result}, 16);
        for (long i = 0; i < page_count; i++) transmit(pages[i], PAGE), munmap(pages[i], PAGE);
        page_count = 0;
    }
}
