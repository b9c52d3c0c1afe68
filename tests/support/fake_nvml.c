/* A stand-in for libnvidia-ml, with two cards and one MIG slice. Tests set its variables through ctypes.
   The signatures, layouts and codes are those that nvidia-ml-py declares. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6, WRONG_VERSION = 25 };
typedef unsigned long long u64;
typedef struct { u64 millijoules, used_bytes, reasons, utilization, clock, mig_mode, tensor_permille, tensor_sum, snapshots; } Card;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;

static const char *UUIDS[] = {"GPU-0000", "GPU-1234", "MIG-5678"};
static const u64 TOTAL_BYTES = 80ULL << 30, RESERVED_BYTES = 1ULL << 29;

volatile Card cards[3];
volatile int users, init_error, energy_error, device_error, hangs, is_hanging, has_gpm, gpm_error, gpm_samples, highest_clock = 2000;

int nvmlInitWithFlags(unsigned flags) { return init_error ? init_error : (users++, SUCCESS); }
int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "an error"; }

static int status(void) { return users ? device_error : UNINITIALIZED; }

int nvmlDeviceGetHandleByUUID(const char *uuid, volatile Card **card) {
    for (int i = 0; i < 3; i++)
        if (!strcmp(uuid, UUIDS[i])) return *card = &cards[i], users ? SUCCESS : UNINITIALIZED;
    return NOT_FOUND;
}

int nvmlDeviceGetMigMode(Card *card, unsigned *now, unsigned *pending) {
    return *now = *pending = card->mig_mode, status();
}

int nvmlDeviceGetTotalEnergyConsumption(Card *card, u64 *millijoules) {
    while ((is_hanging = hangs)) usleep(1000);
    return *millijoules = card->millijoules, energy_error ? energy_error : status();
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned rates[2]) {
    return rates[0] = card->utilization, rates[1] = 7, status();
}

int nvmlDeviceGetClockInfo(Card *card, unsigned type, unsigned *megahertz) {
    return *megahertz = card->clock, type == 1 ? status() : INVALID_ARGUMENT;
}

int nvmlDeviceGetMaxClockInfo(Card *card, unsigned type, unsigned *megahertz) {
    return *megahertz = highest_clock, type == 1 ? status() : INVALID_ARGUMENT;
}

int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    u64 used = card->used_bytes + RESERVED_BYTES;
    return *memory = (Memory){TOTAL_BYTES, TOTAL_BYTES - used, used}, status();
}

#ifdef OLD_DRIVER
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, u64 *bits) { return *bits = card->reasons, status(); }
#else
/* A snapshot adds the card's present activity to a running sum, and a metric is the mean between two snapshots. */
typedef struct { u64 tensor_sum, number; } Snapshot;
typedef struct { unsigned id, status; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; Snapshot *first, *second; Metric metrics[1]; } Request;

int nvmlGpmQueryDeviceSupport(Card *card, unsigned support[2]) { return support[1] = has_gpm, status(); }
int nvmlGpmSampleAlloc(Snapshot **made) { return *made = calloc(1, sizeof(Snapshot)), gpm_samples++, SUCCESS; }
int nvmlGpmSampleFree(Snapshot *made) { return free(made), gpm_samples--, SUCCESS; }

int nvmlGpmSampleGet(Card *card, Snapshot *taken) {
    if (gpm_error) return gpm_error;
    return *taken = (Snapshot){card->tensor_sum += card->tensor_permille, ++card->snapshots}, status();
}

int nvmlGpmMetricsGet(Request *request) {
    Snapshot *first = request->first, *second = request->second;
    if (request->version != 1 || request->count != 1 || second->number <= first->number) return INVALID_ARGUMENT;
    request->metrics[0].status = request->metrics[0].id == 5 ? SUCCESS : INVALID_ARGUMENT;
    request->metrics[0].value = (second->tensor_sum - first->tensor_sum) / 10.0 / (second->number - first->number);
    return status();
}

int nvmlDeviceGetCurrentClocksEventReasons(Card *card, u64 *bits) { return *bits = card->reasons, status(); }

int nvmlDeviceGetMemoryInfo_v2(Card *card, Memory2 *memory) {
    if (memory->version != (2 << 24 | sizeof(Memory2))) return WRONG_VERSION;
    u64 used = card->used_bytes;
    *memory = (Memory2){memory->version, TOTAL_BYTES, RESERVED_BYTES, TOTAL_BYTES - RESERVED_BYTES - used, used};
    return status();
}
#endif
