/* Preloaded, it makes the kernel that armalloc's modules see a harsher one. Others see the real one.
 * The environment sets:
 *   PAGE       the page size, which every call must then respect
 *   ADDRESSES  the bytes that may be mapped at once
 *   OLD        mremap knows no MREMAP_DONTUNMAP, as before Linux 5.7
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

long failures, moves, mapped; /* for the tests to read */

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }

static int is_armalloc(void *caller) {
    Dl_info info;
    return dladdr(caller, &info) && strstr(info.dli_fname, "armalloc/_native/pages.");
}

static int fails(void) {
    static unsigned seed = 1;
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
    char *start = (char *)syscall(SYS_mmap, NULL, size + page, access, flags, -1, 0);
    if (start == MAP_FAILED || !page) return start;
    size_t head = -(uintptr_t)start % page;
    if (head) syscall(SYS_munmap, start, head);
    syscall(SYS_munmap, start + head + size, page - head);
    return start + head;
}

void *mmap64(void *address, size_t size, int access, int flags, int fd, off64_t offset) {
    if (!FROM_ARMALLOC) return (void *)syscall(SYS_mmap, address, size, access, flags, fd, offset);
    require_pages(address, size);
    if (fails()) return MAP_FAILED;
    if (setting("ADDRESSES") && mapped + size > (size_t)setting("ADDRESSES")) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    void *result = address ? (void *)syscall(SYS_mmap, address, size, access, flags, fd, offset)
                           : aligned_mapping(size, access, flags);
    if (result != MAP_FAILED && address && result != address) { /* that place was taken */
        syscall(SYS_munmap, result, size);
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
    }
    return syscall(SYS_munmap, address, size);
}

int mprotect(void *address, size_t size, int access) {
    if (FROM_ARMALLOC && (require_pages(address, size), fails())) return -1;
    return syscall(SYS_mprotect, address, size, access);
}

int madvise(void *address, size_t size, int advice) {
    if (FROM_ARMALLOC && (require_pages(address, size), fails())) return -1;
    return syscall(SYS_madvise, address, size, advice);
}

void *mremap(void *source, size_t size, size_t new_size, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    void *target = flags & (MREMAP_FIXED | DONTUNMAP) ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (!FROM_ARMALLOC) return (void *)syscall(SYS_mremap, source, size, new_size, flags, target);
    require_pages(source, size | new_size | (uintptr_t)target);
    if (setting("OLD") && flags & DONTUNMAP) {
        errno = EINVAL;
        return MAP_FAILED;
    }
    size_t head = setting("SEAM") - (uintptr_t)source;
    if (target && 0 < head && head < size) {
        syscall(SYS_mremap, source, head, head, flags, target);
        errno = ENOMEM;
        return MAP_FAILED;
    }
    if (fails()) {
        if (target && failures % 3) syscall(SYS_munmap, target, new_size);
        /* As if another thread's mmap had taken the place. Whoever touches it crashes. */
        if (target && failures % 3 == 1)
            syscall(SYS_mmap, target, new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        return MAP_FAILED;
    }
    if (!target && flags & MREMAP_MAYMOVE && setting("PAGE")) {
        target = aligned_mapping(new_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
        flags |= MREMAP_FIXED;
    }
    void *result = (void *)syscall(SYS_mremap, source, size, new_size, flags, target);
    if (result != MAP_FAILED) moves += flags & MREMAP_MAYMOVE, mapped += new_size - size;
    return result;
}
