// A stand-in for libcuda.so.1. With OLD it has no checkpoint calls.
#include "machine.h"

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, OPERATING_SYSTEM = 304, ILLEGAL_STATE = 401 };

typedef struct { unsigned timeout_ms, reserved0; u64 reserved1[7]; } lock_args;
typedef struct { u64 reserved[8]; } other_args;
typedef struct { unsigned char before[16], after[16]; } gpu_pair;
typedef struct { gpu_pair *pairs; unsigned count, reserved0; u64 reserved1[6]; } restore_args;

static _Atomic int initialized;

int cuInit(unsigned flags) {
	hang_if_told(__func__);
	if (flags) return INVALID_VALUE;
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	if (visible && !*visible) return NO_DEVICE;
	initialized = 1;
	return OK;
}

#ifndef OLD
static int frozen(int pid) {
	char path[2 * PATH], groups[4 * PATH] = "", group[PATH] = "";
	snprintf(path, sizeof path, "/proc/%d/cgroup", pid);
	scan(path, "%4095[^\1]", groups);
	char *line = strstr(groups, "0::/");
	if (line) sscanf(line, "0::%1023[^\n]", group);
	int is_frozen = 0;
	for (int hybrid = 0; hybrid < 2; hybrid++) {
		snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/cgroup.events", hybrid ? "/unified" : "", group);
		scan(path, "populated %*d frozen %d", &is_frozen);
	}
	return is_frozen;
}

static int find(int pid, struct process *p) {
	struct process all[MOST];
	for (int n = living(all); n--;)
		if (all[n].pid == pid) return *p = all[n], 1;
	return 0;
}

// The real calls are answered by a thread in the process itself, which is why they hang while it is stopped.
static int reach(const char *function, int pid, struct process *p) {
	hang_if_told(function);
	if (!initialized) return NOT_INITIALIZED;
	while (find(pid, p)) {
		if (run_state(pid) != 'T' && !frozen(pid)) return OK;
		usleep(POLL_MICROS);
	}
	return NOT_INITIALIZED;
}

static int only_draws(struct process *p) {
	struct card c;
	int draws = 0;
	for (int i = 0; read_card(i, &c); i++) {
		if (!read_use(p, i)) continue;
		if (p->graphics != 1) return 0;
		draws = 1;
	}
	return draws;
}

static int fits(struct process *p) {
	struct card c;
	for (int i = 0; read_card(i, &c); i++)
		if (read_use(p, i) && used_mib(i) + p->mib > c.mib) return 0;
	return 1;
}

static int set_state(const struct process *p, const char *state) {
	char draft[PATH];
	FILE *f = fopen(path_in(draft, "processes/%s/.state", p->key), "we");
	if (!f) return OPERATING_SYSTEM;
	fputs(state, f);
	return fclose(f) || rename(draft, AT("processes/%s/state", p->key)) ? OPERATING_SYSTEM : OK;
}

static int card_called(const unsigned char *uuid) {
	struct card c;
	for (int i = 0; read_card(i, &c); i++) {
		int same = 0;
		const char *digits = c.uuid + strlen("GPU");
		for (unsigned char byte; same < 16; same++, digits += 2) {
			digits += *digits == '-';
			if (sscanf(digits, "%2hhx", &byte) != 1 || byte != uuid[same]) break;
		}
		if (same == 16) return i;
	}
	return -1;
}

// As NVIDIA documents, a mapping must name every card of the machine, and each once.
static int swap_cards(const struct process *p, const restore_args *args) {
	struct card c;
	int cards = 0, from[MOST] = {0}, to[MOST] = {0};
	while (read_card(cards, &c)) cards++;
	if (args->count != (unsigned)cards) return INVALID_VALUE;
	for (int i = 0; i < cards; i++) {
		int before = card_called(args->pairs[i].before), after = card_called(args->pairs[i].after);
		if (before < 0 || after < 0 || from[before]++ || to[after]++) return INVALID_VALUE;
	}
	for (int i = 0; i < cards; i++) rename(AT("processes/%s/card%d", p->key, i), AT("processes/%s/was%d", p->key, i));
	for (int i = 0; i < cards; i++)
		rename(AT("processes/%s/was%d", p->key, card_called(args->pairs[i].before)),
			AT("processes/%s/card%d", p->key, card_called(args->pairs[i].after)));
	return OK;
}

static int change(const char *function, int pid, const void *args, const char *from, const char *to) {
	struct process p;
	int refusal = reach(function, pid, &p), restoring = !strcmp(from, "parked");
	if (refusal) return refusal;
	if (only_draws(&p)) return NOT_INITIALIZED;
	// As is reported of driver 580, a restore that has run out of memory can never be made good.
	if (restoring && is(&p, "stranded")) return OPERATING_SYSTEM;
	if (!is(&p, from)) return ILLEGAL_STATE;
	if (restoring && args && ((const restore_args *)args)->count && swap_cards(&p, args)) return INVALID_VALUE;
	if (restoring && !fits(&p)) return set_state(&p, "stranded"), OUT_OF_MEMORY;
	return set_state(&p, to);
}

static int step(const char *function, int pid, const void *args, size_t first_reserved, const char *from, const char *to) {
	int result = OK;
	for (size_t i = first_reserved; args && i < sizeof(other_args); i++)
		if (((const char *)args)[i]) result = INVALID_VALUE;
	if (!result) result = change(function, pid, args, from, to);
	int log = open(AT("calls"), O_WRONLY | O_APPEND | O_CLOEXEC);
	if (log >= 0) {
		dprintf(log, "%s %d %d\n", function + strlen("cuCheckpointProcess"), pid, result);
		close(log);
	}
	return result;
}

int cuCheckpointProcessGetState(int pid, int *state) {
	struct process p;
	int refusal = reach(__func__, pid, &p);
	if (refusal) return refusal;
	*state = is(&p, "running") ? 0 : is(&p, "locked") ? 1 : 2;
	return only_draws(&p) ? NOT_INITIALIZED : OK;
}

// The timeout is ignored, so that callers meet the worst case: a lock that lands after they gave up.
int cuCheckpointProcessLock(int pid, lock_args *args) { return step(__func__, pid, args, sizeof args->timeout_ms, "running", "locked"); }
int cuCheckpointProcessCheckpoint(int pid, other_args *args) { return step(__func__, pid, args, 0, "locked", "parked"); }
int cuCheckpointProcessRestore(int pid, restore_args *args) {
	return step(__func__, pid, args, sizeof args->pairs + sizeof args->count, "parked", "locked");
}
int cuCheckpointProcessUnlock(int pid, other_args *args) { return step(__func__, pid, args, 0, "locked", "running"); }
#endif
