/* Each vendor's rules for USE_HOST_PTR, ALLOC_HOST_PTR and SVM: which of them share, and how. */
#include "standin.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* What clSVMAlloc returned. */
typedef struct {
    void *address;
    long buffers; /* over it, and not yet destroyed */
} Svm;

static void *svms;

static void *svm_alloc(cl_context context, cl_svm_mem_flags flags, size_t size, cl_uint alignment) {
    if (values.no_svm) broken("no SVM", 0);
    if (flags & CL_MEM_SVM_FINE_GRAIN_BUFFER && (values.non_coherent || values.discrete))
        broken("no fine-grained SVM", 0);
    void *address = must_fail() ? NULL : driver->clSVMAlloc(context, flags, size, alignment);
    lock();
    if (address) add_record(&svms, address, sizeof(Svm));
    unlock();
    return address;
}

static void svm_free(cl_context context, void *address) {
    values.calls++;
    lock();
    Svm *svm = find_record(&svms, address);
    if (svm) unlist_record(&svms, svm);
    unlock();
    if (svm && svm->buffers) broken("SVM freed before its buffer", 0);
    free(svm);
    driver->clSVMFree(context, address);
}

static Kind kind_of_own_memory(Kind if_coherent, Kind if_copied) {
    return values.non_coherent ? NON_COHERENT : values.copies_own_memory ? if_copied : if_coherent;
}

static Kind kind_of_host_pointer(const Memory *model) {
    bool is_odd = (uintptr_t)model->host % getpagesize() || model->size % 64;
    bool copies = (values.copies_host_pointers && !(model->flags & FORCE_HOST_MEMORY_INTEL)) ||
                  (values.picky_host_pointers && is_odd) ||
                  (values.copies_above && model->size > (size_t)values.copies_above);
    return copies ? COPIED_HOST_POINTER : values.non_coherent ? NON_COHERENT : HOST_POINTER;
}

cl_mem_flags decide_sharing(Memory *model, void *host) {
    cl_mem_flags flags = model->flags & ~FORCE_HOST_MEMORY_INTEL;
    if (flags & CL_MEM_USE_HOST_PTR) {
        model->host = host;
        lock();
        Svm *svm = find_record(&svms, host);
        if (svm) svm->buffers++;
        unlock();
        model->kind = svm ? kind_of_own_memory(HOST_POINTER, COPIED_HOST_POINTER)
                          : kind_of_host_pointer(model);
        if (has_two_copies(model)) flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    } else if (flags & CL_MEM_ALLOC_HOST_PTR) {
        model->kind = kind_of_own_memory(PLAIN, COPIED_OWN_MEMORY);
        if (has_two_copies(model)) {
            int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            model->pages = mmap(NULL, 2 * model->size + getpagesize(), PROT_NONE, kind, -1, 0);
            if (model->pages == MAP_FAILED) abort();
            model->host = model->pages;
        }
    }
    return flags;
}

void end_sharing(Memory *root) {
    if (root->pages) munmap(root->pages, 2 * root->size + getpagesize());
    Svm *svm = root->flags & CL_MEM_USE_HOST_PTR ? find_record(&svms, root->host) : NULL;
    if (svm && svm->buffers) svm->buffers--;
}

bool has_two_copies(const Memory *root) {
    return root->kind >= COPIED_HOST_POINTER && root->kind <= NON_COHERENT;
}

void show_pages(Memory *root) {
    if (!root->pages) return;
    size_t page = getpagesize(), second = (root->size + page - 1) / page * page;
    if (values.mappings_move) root->host = root->pages + (root->host == root->pages ? second : 0);
    mprotect(root->host, root->size, PROT_READ | PROT_WRITE);
}

void hide_pages(Memory *root) {
    if (root->pages && values.mappings_vanish) mprotect(root->host, root->size, PROT_NONE);
}

void install_sharing(cl_icd_dispatch *layer) {
    layer->clSVMAlloc = svm_alloc;
    layer->clSVMFree = svm_free;
}
