/* What the device says of itself. */
#include "standin.h"

enum { MOST_EXTENSIONS = 256 };

size_t sub_buffer_alignment(void) { return values.discrete ? 512 : 1; }

static size_t list_extensions(cl_device_id device, cl_name_version *list) {
    const cl_version arm = CL_MAKE_VERSION(1, values.arm_minor_version, 0);
    const cl_version first = CL_MAKE_VERSION(1, 0, 0);
    const struct {
        bool offered;
        cl_name_version extension;
    } added[] = {
        {values.arm_host || values.arm_dma_buf, {arm, "cl_arm_import_memory"}},
        {values.arm_host, {arm, "cl_arm_import_memory_host"}},
        {values.arm_dma_buf, {arm, "cl_arm_import_memory_dma_buf"}},
        {values.arm_protected, {arm, "cl_arm_import_memory_protected"}},
        {values.khr_dma_buf, {first, "cl_khr_external_memory"}},
        {values.khr_dma_buf, {first, "cl_khr_external_memory_dma_buf"}},
        {values.nv_create_buffer, {first, "cl_nv_create_buffer"}},
        {values.intel_force_host, {first, "cl_intel_mem_force_host_memory"}},
    };
    size_t size = 0, room = MOST_EXTENSIONS * sizeof *list - sizeof added;
    driver->clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS_WITH_VERSION, room, list, &size);
    size_t count = size / sizeof *list;
    for (size_t i = 0; i < sizeof added / sizeof *added; i++)
        if (added[i].offered) list[count++] = added[i].extension;
    return count;
}

static cl_int get_device_info(cl_device_id device, cl_device_info name, size_t room, void *out,
                              size_t *size_ret) {
    values.calls++;
    if (name == CL_DEVICE_EXTENSIONS || name == CL_DEVICE_EXTENSIONS_WITH_VERSION) {
        cl_name_version list[MOST_EXTENSIONS];
        size_t count = list_extensions(device, list);
        if (name == CL_DEVICE_EXTENSIONS_WITH_VERSION)
            return answer(list, count * sizeof *list, room, out, size_ret);
        char names[sizeof list] = "";
        for (size_t i = 0; i < count; i++) strcat(strcat(names, list[i].name), " ");
        return answer(names, strlen(names) + 1, room, out, size_ret);
    }
    if (name == CL_DEVICE_MAX_MEM_ALLOC_SIZE && values.largest_buffer)
        return answer(&(cl_ulong){values.largest_buffer}, sizeof(cl_ulong), room, out, size_ret);
    if (name == CL_DEVICE_SVM_CAPABILITIES &&
        (values.no_svm || values.non_coherent || values.discrete)) {
        cl_device_svm_capabilities offered = values.no_svm ? 0 : CL_DEVICE_SVM_COARSE_GRAIN_BUFFER;
        return answer(&offered, sizeof offered, room, out, size_ret);
    }
    if (name == CL_DEVICE_TYPE && values.gpu)
        return answer(&(cl_device_type){CL_DEVICE_TYPE_GPU}, sizeof(cl_ulong), room, out, size_ret);
    if (name == CL_DEVICE_HOST_UNIFIED_MEMORY && values.discrete)
        return answer(&(cl_bool){CL_FALSE}, sizeof(cl_bool), room, out, size_ret);
    if (name == CL_DEVICE_MEM_BASE_ADDR_ALIGN && values.discrete)
        return answer(&(cl_uint){8 * sub_buffer_alignment()}, sizeof(cl_uint), room, out, size_ret);
    return driver->clGetDeviceInfo(device, name, room, out, size_ret);
}

static cl_int get_context_info(cl_context context, cl_context_info name, size_t room, void *out,
                               size_t *size_ret) {
    values.calls++;
    return driver->clGetContextInfo(context, name, room, out, size_ret);
}

void install_device(cl_icd_dispatch *layer) {
    layer->clGetDeviceInfo = get_device_info;
    layer->clGetContextInfo = get_context_info;
}
