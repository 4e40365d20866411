/* Preloaded, it makes the kernel that armalloc's modules see a harsher one. Others see the real one.
 * The environment sets:
 *   PAGE       the page size, which every call must then respect
 *   ADDRESSES  the bytes that may be mapped at once
 *   OLD        mremap knows no MREMAP_DONTUNMAP, as before Linux 5.7
 *   DEAF       1: MADV_DONTNEED does nothing, as under an old qemu
 *              2: it does nothing where pages were moved away, as under qemu 7
 *   FLAKY      one call in so many fails; a failed move may first unmap its target
 *   SEAM       an address between two mappings, at which a move fails halfway, as from Linux 6.17
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FROM_ARMALLOC is_armalloc(__builtin_return_address(0))
#define DONTUNMAP 4

long calls, failures, moves, mapped; /* for the tests to read */

#define real(...) ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(__VA_ARGS__)

static uintptr_t moved_from;

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

static int is_armalloc(void *caller) {
    Dl_info info;
    return dladdr(caller, &info) && strstr(info.dli_fname, "armalloc/_native/pages.");
}

static int fails(void) {
    static unsigned seed = 1;
    calls++;
    if (!setting("FLAKY") || rand_r(&seed) % setting("FLAKY")) return 0;
    failures++;
    errno = ENOMEM;
    return 1;
}

static void require_pages(void *address, size_t size) {
    if (setting("PAGE") && ((uintptr_t)address | size) % setting("PAGE")) abort();
}

long sysconf(int name) {
    extern long __sysconf(int);
    return name == _SC_PAGESIZE && setting("PAGE") && FROM_ARMALLOC ? setting("PAGE") : __sysconf(name);
}

static char *aligned_mapping(size_t size, int access, int flags) {
    size_t page = setting("PAGE");
    char *start = (char *)real(SYS_mmap, NULL, size + page, access, flags, -1, 0);
    if (start == MAP_FAILED || !page) return start;
    size_t head = -(uintptr_t)start % page;
    if (head) real(SYS_munmap, start, head);
    real(SYS_munmap, start + head + size, page - head);
    return start + head;
}

void *mmap64(void *address, size_t size, int access, int flags, int fd, off64_t offset) {
    if (!FROM_ARMALLOC) return (void *)real(SYS_mmap, address, size, access, flags, fd, offset);
    require_pages(address, size);
    if (fails()) return MAP_FAILED;
    if (setting("ADDRESSES") && mapped + size > (size_t)setting("ADDRESSES")) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    void *result = address ? (void *)real(SYS_mmap, address, size, access, flags, fd, offset)
                           : aligned_mapping(size, access, flags);
    if (result != MAP_FAILED && address && result != address) { /* that place was taken */
        real(SYS_munmap, result, size);
        result = aligned_mapping(size, access, flags);
    }
    if (result != MAP_FAILED) mapped += size;
    return result;
}

int munmap(void *address, size_t size) {
    if (FROM_ARMALLOC) {
        require_pages(address, size);
        if (fails()) return -1;
        mapped -= size;
        if (moved_from - (uintptr_t)address < size) moved_from = 0;
    }
    return real(SYS_munmap, address, size);
}

int madvise(void *address, size_t size, int advice) {
    if (FROM_ARMALLOC && (require_pages(address, size), fails())) return -1;
    if (FROM_ARMALLOC && advice == MADV_DONTNEED && setting("DEAF"))
        if (setting("DEAF") == 1 || moved_from - (uintptr_t)address < size) return 0;
    return real(SYS_madvise, address, size, advice);
}

static void *remap(void *source, size_t size, size_t new_size, long flags, void *target) {
    require_pages(source, size | new_size | (uintptr_t)target);
    if (setting("OLD") && flags & DONTUNMAP) {
        errno = EINVAL;
        return MAP_FAILED;
    }
    size_t head = setting("SEAM") - (uintptr_t)source;
    if (target && 0 < head && head < size) {
        real(SYS_mremap, source, head, head, flags, target);
        errno = ENOMEM;
        return MAP_FAILED;
    }
    if (fails()) {
        if (target && failures % 3) real(SYS_munmap, target, new_size);
        /* As if another thread's mmap had taken the place. Whoever touches it crashes. */
        if (target && failures % 3 == 1)
            real(SYS_mmap, target, new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        return MAP_FAILED;
    }
    if (!target && flags & MREMAP_MAYMOVE && setting("PAGE")) {
        target = aligned_mapping(new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
        flags |= MREMAP_FIXED;
    }
    void *result = (void *)real(SYS_mremap, source, size, new_size, flags, target);
    if (flags & DONTUNMAP) moved_from = (uintptr_t)source;
    if (result != MAP_FAILED) moves += flags & MREMAP_MAYMOVE, mapped += new_size - size;
    return result;
}

/* UCX before 1.15 hooks this and drops the target, so armalloc must not call it. */
void *mremap(void *source, size_t size, size_t new_size, int flags, ...) {
    if (FROM_ARMALLOC) abort();
    return (void *)real(SYS_mremap, source, size, new_size, flags, NULL);
}

long syscall(long number, ...) {
    long a[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(rest, long);
    va_end(rest);
    if (number == SYS_mremap && FROM_ARMALLOC)
        return (long)remap((void *)a[0], a[1], a[2], a[3], (void *)a[4]);
    return real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
