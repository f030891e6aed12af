// What both libraries know of their machine. It is all in files beside them; machine.go describes those.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST = 512, PATH = 1024, WORD = 96, POLL_MICROS = 2000 };

typedef unsigned long long u64;

struct card {
	char uuid[WORD], model[WORD], fault[WORD];
	u64 mib;
};

struct process {
	char key[WORD], state[WORD];
	int pid, busy, graphics;
	u64 mib;
};

static char dir[PATH];

__attribute__((constructor)) static void find_dir(void) {
	Dl_info self;
	dladdr(dir, &self);
	snprintf(dir, sizeof dir, "%.*s", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
}

static const char *path_in(char *path, const char *format, ...) {
	va_list args;
	va_start(args, format);
	int n = snprintf(path, PATH, "%s/", dir);
	vsnprintf(path + n, PATH - n, format, args);
	va_end(args);
	return path;
}

#define AT(...) path_in((char[PATH]){0}, __VA_ARGS__)

static int scan(const char *path, const char *format, ...) {
	FILE *f = fopen(path, "re");
	if (!f) return 0;
	va_list args;
	va_start(args, format);
	int n = vfscanf(f, format, args);
	va_end(args);
	fclose(f);
	return n < 0 ? 0 : n;
}

static u64 now_micros(void) {
	struct timespec t;
	clock_gettime(CLOCK_REALTIME, &t);
	return t.tv_sec * 1000000ULL + t.tv_nsec / 1000;
}

static void hang_if_told(const char *function) {
	int length = strcspn(function, "_");
	while (access(AT("hang-%.*s", length, function), F_OK) == 0) usleep(POLL_MICROS);
}

static int read_card(int index, struct card *c) {
	memset(c, 0, sizeof *c);
	scan(AT("fault%d", index), "%95s", c->fault);
	return scan(AT("card%d", index), "%95s %llu %95[^\n]", c->uuid, &c->mib, c->model) == 3;
}

// run_state is the kernel's letter for a process, or 0 once it is dead.
static char run_state(int pid) {
	char path[PATH], stat[PATH] = "";
	snprintf(path, sizeof path, "/proc/%d/stat", pid);
	scan(path, "%1023[^\n]", stat);
	char *name_end = strrchr(stat, ')');
	return !name_end || name_end[2] == 'Z' || name_end[2] == 'X' ? 0 : name_end[2];
}

static int pid_of(const char *key) {
	int fd = open(AT("processes/%s/alive", key), O_RDONLY | O_CLOEXEC);
	if (fd < 0) return atoi(key);
	struct flock lock = {.l_type = F_WRLCK};
	int held = fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
	close(fd);
	return held ? lock.l_pid : 0;
}

// living lists the live processes, in a stable order, without what they have on any card.
static int living(struct process *all) {
	struct dirent **entries;
	int n = 0, count = scandir(AT("processes"), &entries, NULL, alphasort);
	for (int i = 0; i < count; i++) {
		struct process p = {.state = "running"};
		snprintf(p.key, WORD, "%.95s", entries[i]->d_name);
		free(entries[i]);
		if (p.key[0] == '.' || n == MOST || (p.pid = pid_of(p.key)) <= 0 || !run_state(p.pid)) continue;
		scan(AT("processes/%s/state", p.key), "%95s", p.state);
		all[n++] = p;
	}
	if (count >= 0) free(entries);
	return n;
}

static int is(const struct process *p, const char *state) { return strcmp(p->state, state) == 0; }

static int read_use(struct process *p, int card) {
	return scan(AT("processes/%s/card%d", p->key, card), "%llu %d %d", &p->mib, &p->busy, &p->graphics) == 3;
}

// frame is one line of a replay. Index 0 is the guest and 1 the owner.
struct frame {
	u64 at, mib[2];
	int pids[2], percent, named, sm;
};

static int next_frame(FILE *f, struct frame *next) {
	struct frame r;
	int n = fscanf(f, "%llu %d %d %llu %d %llu %d %d", &r.at, &r.percent, &r.pids[0], &r.mib[0], &r.pids[1], &r.mib[1], &r.named, &r.sm);
	if (n != 8 || r.at > now_micros()) return 0;
	*next = r;
	return 1;
}

// current_frame is all zeroes unless the card replays.
static struct frame current_frame(int card) {
	struct frame r = {0};
	FILE *f = fopen(AT("replay%d", card), "re");
	if (!f) return r;
	while (next_frame(f, &r)) continue;
	fclose(f);
	return r;
}

static int on_card(int card, struct process *found) {
	struct frame r = current_frame(card);
	int n = 0;
	for (int i = 0, count = living(found); i < count; i++) {
		struct process p = found[i];
		int present = read_use(&p, card);
		for (int role = 0; role < 2; role++)
			if (p.pid == r.pids[role]) p.mib = r.mib[role], present = p.mib > 0;
		p.busy = p.busy && is(&p, "running");
		if (present && (is(&p, "running") || is(&p, "locked"))) found[n++] = p;
	}
	return n;
}

static u64 used_mib(int card) {
	struct process found[MOST];
	u64 used = 0;
	for (int n = on_card(card, found); n--;) used += found[n].mib;
	return used;
}
