/*
 * A stand-in for NVIDIA's libnvidia-ml.so.1, which answers for simulated GPUs.
 *
 * It reads the folder above its own at every call, so a device can change under a running agent.
 * driver.py writes that folder and describes it. A call that is not defined here fails in
 * nvidia-ml-py as it does on an old driver.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
} Status;

/* The device's index plus one, since a handle is never null. */
typedef uintptr_t Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;

enum { CLOCK_SM = 1, UNCORRECTED = 1, LINE = 128 };

#define TRY(call) do { Status status = (call); if (status != SUCCESS) return status; } while (0)

static char root[PATH_MAX];
static atomic_int sessions;

__attribute__((constructor)) static void find_root(void) {
    Dl_info self;
    char library[PATH_MAX];
    if (dladdr(root, &self) && realpath(self.dli_fname, library))
        strcpy(root, dirname(dirname(library)));
}

static Status read_line(const char *name, char *line, unsigned size) {
    char path[PATH_MAX + LINE], buffer[LINE];
    snprintf(path, sizeof path, "%s/%s", root, name);
    FILE *file = fopen(path, "re");
    if (!file) return NOT_SUPPORTED;
    char *found = fgets(buffer, sizeof buffer, file);
    fclose(file);
    if (!found) return NOT_SUPPORTED;
    buffer[strcspn(buffer, "\n")] = '\0';
    if (strlen(buffer) >= size) return INSUFFICIENT_SIZE;
    strcpy(line, buffer);
    return SUCCESS;
}

static Status read_field(Device device, const char *field, char *line, unsigned size) {
    char name[LINE];
    snprintf(name, sizeof name, "gpus/%u/%s", (unsigned)device - 1, field);
    return read_line(name, line, size);
}

static int exists(Device device) {
    char uuid[LINE];
    return read_field(device, "uuid", uuid, LINE) == SUCCESS;
}

static Status check(Device device) {
    char lost[LINE];
    if (!sessions) return UNINITIALIZED;
    if (!exists(device)) return INVALID_ARGUMENT;
    if (read_field(device, "lost", lost, LINE) == SUCCESS && atoi(lost)) return GPU_IS_LOST;
    return SUCCESS;
}

static Status text(Device device, const char *field, char *value, unsigned size) {
    TRY(check(device));
    return read_field(device, field, value, size);
}

static Status u64(Device device, const char *field, unsigned long long *value) {
    char line[LINE];
    TRY(text(device, field, line, LINE));
    *value = strtoull(line, NULL, 0);
    return SUCCESS;
}

static Status u32(Device device, const char *field, unsigned *value) {
    unsigned long long wide;
    TRY(u64(device, field, &wide));
    *value = wide;
    return SUCCESS;
}

static Status unsupported(Device device) {
    TRY(check(device));
    return NOT_SUPPORTED;
}

/* The driver. */

Status nvmlInitWithFlags(unsigned flags) {
    char version[LINE];
    if (read_line("version", version, LINE) != SUCCESS) return DRIVER_NOT_LOADED;
    sessions++;
    return SUCCESS;
}

Status nvmlShutdown(void) {
    if (!sessions) return UNINITIALIZED;
    sessions--;
    return SUCCESS;
}

Status nvmlSystemGetDriverVersion(char *version, unsigned size) {
    return sessions ? read_line("version", version, size) : UNINITIALIZED;
}

Status nvmlDeviceGetCount_v2(unsigned *count) {
    if (!sessions) return UNINITIALIZED;
    for (*count = 0; exists(*count + 1); ++*count) continue;
    return SUCCESS;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    *device = (Device)index + 1;
    return check(*device);
}

/* What a device is. */

Status nvmlDeviceGetName(Device device, char *name, unsigned size) {
    return text(device, "name", name, size);
}

Status nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) {
    return text(device, "uuid", uuid, size);
}

Status nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    char line[LINE];
    TRY(text(device, "compute_capability", line, LINE));
    return sscanf(line, "%d.%d", major, minor) == 2 ? SUCCESS : NOT_SUPPORTED;
}

Status nvmlDeviceGetMaxClockInfo(Device device, unsigned clock, unsigned *megahertz) {
    return clock == CLOCK_SM ? u32(device, "max_clock_mhz", megahertz) : unsupported(device);
}

Status nvmlDeviceGetMaxPcieLinkGeneration(Device device, unsigned *generation) {
    return u32(device, "pcie_generation", generation);
}

Status nvmlDeviceGetCurrPcieLinkWidth(Device device, unsigned *lanes) {
    return u32(device, "pcie_width", lanes);
}

Status nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned *active) {
    unsigned links;
    TRY(u32(device, "nvlinks", &links));
    *active = 1;
    return link < links ? SUCCESS : NOT_SUPPORTED;
}

Status nvmlDeviceGetNvLinkVersion(Device device, unsigned link, unsigned *version) {
    TRY(nvmlDeviceGetNvLinkState(device, link, version));
    return u32(device, "nvlink_version", version);
}

/* How it is doing. */

Status nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    unsigned long long total, used;
    TRY(u64(device, "memory_mib", &total));
    TRY(u64(device, "memory_used_mib", &used));
    *memory = (Memory){total << 20, (total - used) << 20, used << 20};
    return SUCCESS;
}

Status nvmlDeviceGetUtilizationRates(Device device, Utilization *percent) {
    TRY(u32(device, "utilization_percent", &percent->gpu));
    percent->memory = percent->gpu;
    return SUCCESS;
}

Status nvmlDeviceGetClockInfo(Device device, unsigned clock, unsigned *megahertz) {
    return clock == CLOCK_SM ? u32(device, "clock_mhz", megahertz) : unsupported(device);
}

Status nvmlDeviceGetCurrentClocksEventReasons(Device device, unsigned long long *bits) {
    return u64(device, "clock_event_reasons", bits);
}

Status nvmlDeviceGetTotalEccErrors(Device device, unsigned kind, unsigned counter,
                                   unsigned long long *errors) {
    return kind == UNCORRECTED ? u64(device, "uncorrected_errors", errors) : unsupported(device);
}
