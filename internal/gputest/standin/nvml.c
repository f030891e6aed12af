// A stand-in for libnvidia-ml.so.1. With OLD it has only the calls of a driver from before 510.
// With WIDE its lists of processes are laid out as those of drivers 535.43 to 535.86 are.
#include "machine.h"

enum { OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
	GPU_IS_LOST = 15, RESET_REQUIRED = 16,
	LIB_RM_VERSION_MISMATCH = 18, ARGUMENT_VERSION_MISMATCH = 25 };
enum { SAMPLE_MICROS = 200000, SAMPLES_KEPT = 100, BUSY_PERCENT = 99, BOTH_KINDS = 2, EXCLUSIVE_PROCESS = 3 };

typedef struct opaque *device;
typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { unsigned gpu, memory; } utilization;
typedef struct {
	unsigned pid;
	u64 memory;
	unsigned gpu_instance, compute_instance;
#ifdef WIDE
	u64 protected_memory;
#endif
} process_info;
typedef struct { unsigned pid; u64 at; unsigned sm, memory, encoder, decoder; } process_sample;

#ifdef OLD
#define LIST(kind) nvmlDeviceGet##kind##RunningProcesses_v2
static const u64 reserved = 0;
#else
#define LIST(kind) nvmlDeviceGet##kind##RunningProcesses_v3
static const u64 reserved = 512 << 20;
#endif

// Handles need all 64 bits, as real ones do.
static const u64 first_handle = 0x7f0000000000;
static _Atomic int initialized;

static int index_of(device d) { return (u64)d >= first_handle ? (int)((u64)d - first_handle) : -1; }

static int enter(const char *function, device d, struct card *c) {
	hang_if_told(function);
	if (!initialized) return UNINITIALIZED;
	if (!read_card(index_of(d), c)) return INVALID_ARGUMENT;
	if (!strcmp(c->fault, "lost")) return GPU_IS_LOST;
	return strcmp(c->fault, "reset") ? OK : RESET_REQUIRED;
}

#define ENTER(d) struct card c; int refusal = enter(__func__, d, &c); if (refusal) return refusal

static int in_mig_mode(const struct card *c) { return !strcmp(c->fault, "mig"); }

static int give_text(const char *text, char *to, unsigned room) {
	if (strlen(text) >= room) return INSUFFICIENT_SIZE;
	strcpy(to, text);
	return OK;
}

int nvmlInit_v2(void) {
	hang_if_told(__func__);
	if (access(AT("mismatch"), F_OK) == 0) return LIB_RM_VERSION_MISMATCH;
	initialized = 1;
	return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
	hang_if_told(__func__);
	struct card c;
	for (*count = 0; read_card(*count, &c);) ++*count;
	return initialized ? OK : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *d) {
	ENTER((device)(first_handle + index));
	*d = (device)(first_handle + index);
	return OK;
}

int nvmlDeviceGetUUID(device d, char *uuid, unsigned room) {
	ENTER(d);
	return give_text(c.uuid, uuid, room);
}

int nvmlDeviceGetName(device d, char *name, unsigned room) {
	ENTER(d);
	return give_text(c.model, name, room);
}

int nvmlDeviceGetMinorNumber(device d, unsigned *minor) {
	ENTER(d);
	*minor = index_of(d);
	return OK;
}

// Tests may put more on a card than it holds.
static memory_v2 memory_of(device d, const struct card *c) {
	u64 usable = c->mib << 20, used = used_mib(index_of(d)) << 20;
	if (used > usable) used = usable;
	return (memory_v2){sizeof(memory_v2) | 2 << 24, usable + reserved, reserved, usable - used, used};
}

int nvmlDeviceGetMemoryInfo(device d, memory_v1 *memory) {
	ENTER(d);
	if (!strcmp(c.fault, "unified")) return NOT_SUPPORTED;
	memory_v2 m = memory_of(d, &c);
	*memory = (memory_v1){m.total, m.free, m.used + m.reserved};
	return OK;
}

#ifndef OLD
int nvmlDeviceGetMemoryInfo_v2(device d, memory_v2 *memory) {
	ENTER(d);
	if (!strcmp(c.fault, "unified")) return NOT_SUPPORTED;
	memory_v2 m = memory_of(d, &c);
	if (memory->version != m.version) return ARGUMENT_VERSION_MISMATCH;
	*memory = m;
	return OK;
}
#endif

int nvmlDeviceGetUtilizationRates(device d, utilization *rates) {
	ENTER(d);
	if (in_mig_mode(&c)) return NOT_SUPPORTED;
	struct process found[MOST];
	struct frame r = current_frame(index_of(d));
	*rates = (utilization){r.percent, 0};
	for (int n = r.at ? 0 : on_card(index_of(d), found); n--;)
		if (found[n].busy) rates->gpu = 100;
	return OK;
}

static int list(device d, int graphics, unsigned *count, process_info *infos) {
	struct process found[MOST];
	unsigned room = *count;
	*count = 0;
	for (int i = 0, n = on_card(index_of(d), found); i < n; i++)
		if ((found[i].graphics == graphics || found[i].graphics == BOTH_KINDS) && ++*count <= room) infos[*count - 1] = (process_info){found[i].pid, found[i].mib << 20, ~0U, ~0U};
	return *count > room ? INSUFFICIENT_SIZE : OK;
}

int LIST(Compute)(device d, unsigned *count, process_info *infos) {
	ENTER(d);
	return list(d, 0, count, infos);
}

int LIST(Graphics)(device d, unsigned *count, process_info *infos) {
	ENTER(d);
	return list(d, 1, count, infos);
}

// tally sums up the samples since some time, each of which names one process.
struct tally {
	int samples;
	unsigned sm[MOST];
	u64 last[MOST];
};

static void tally_replay(FILE *replay, const struct process *found, int n, u64 since, struct tally *t) {
	for (struct frame r; next_frame(replay, &r);) {
		if (r.at <= since || !r.named) continue;
		t->samples++;
		for (int i = 0; i < n; i++)
			if (found[i].pid == r.named && is(&found[i], "running")) t->sm[i] += r.sm, t->last[i] = r.at;
	}
}

static void tally_turns(const struct process *found, int n, u64 since, struct tally *t) {
	int busy[MOST], count = 0;
	for (int i = 0; i < n; i++)
		if (found[i].busy) busy[count++] = i;
	for (u64 turn = now_micros() / SAMPLE_MICROS; count && turn * SAMPLE_MICROS > since && t->samples < SAMPLES_KEPT; turn--) {
		int i = busy[turn % count];
		t->samples++, t->sm[i] += BUSY_PERCENT;
		if (!t->last[i]) t->last[i] = turn * SAMPLE_MICROS;
	}
}

// A caller that has missed some samples gets one mean for each process.
int nvmlDeviceGetProcessUtilization(device d, process_sample *samples, unsigned *count, u64 since) {
	ENTER(d);
	if (in_mig_mode(&c)) return NOT_SUPPORTED;
	unsigned room = *count;
	*count = SAMPLES_KEPT;
	if (!samples || room < SAMPLES_KEPT) return INSUFFICIENT_SIZE;

	// No history is kept, so the present can speak only for the time since this card was last asked.
	static _Atomic u64 asked[MOST];
	u64 now = now_micros(), before = asked[index_of(d)], known = (before ? before : now) - SAMPLE_MICROS;
	asked[index_of(d)] = now;
	if (since < known) since = known;

	struct process found[MOST];
	struct tally t = {0};
	int n = on_card(index_of(d), found);
	FILE *replay = fopen(AT("replay%d", index_of(d)), "re");
	if (replay) {
		tally_replay(replay, found, n, since, &t);
		fclose(replay);
	} else {
		tally_turns(found, n, since, &t);
	}
	*count = 0;
	for (int i = 0; i < n && *count < room; i++)
		if (t.last[i]) samples[(*count)++] = (process_sample){found[i].pid, t.last[i], t.sm[i] / t.samples, 0, 0, 0};
	return *count ? OK : NOT_FOUND;
}

int nvmlDeviceGetTotalEccErrors(device d, int uncorrected, int aggregate, u64 *count) {
	ENTER(d);
	// Errors that were corrected, or came before the last reset, are no fault.
	*count = !uncorrected || aggregate || !strcmp(c.fault, "ecc");
	return OK;
}

int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
	ENTER(d);
	*current = *pending = in_mig_mode(&c);
	return OK;
}

int nvmlDeviceGetComputeMode(device d, int *mode) {
	ENTER(d);
	*mode = strcmp(c.fault, "exclusive") ? 0 : EXCLUSIVE_PROCESS;
	return OK;
}
