# This is a job's first process. It sets no trap, so that a stop signal goes straight to those that can save.
unset SLURM_JOB_START
SUBLET_JOB_DIR=$(mktemp -d) || exit
export SUBLET_JOB_DIR
mkdir "$SUBLET_JOB_DIR/bin"
printf '#!/bin/sh\n%s' "$sublet_inside" >"$SUBLET_JOB_DIR/bin/srun"
printf %s "$sublet_script" >"$SUBLET_JOB_DIR/script"
chmod +x "$SUBLET_JOB_DIR/bin/srun" "$SUBLET_JOB_DIR/script"
for sublet_name in scontrol scancel sbatch squeue sacct sinfo; do ln -s srun "$SUBLET_JOB_DIR/bin/$sublet_name"; done
PATH=$SUBLET_JOB_DIR/bin:$PATH
# This is the directory that its member looks in, also for a job that runs in place.
sublet_work=/run/sublet-guest/work
[ -d "$sublet_work" ] || sublet_work=$PWD
rm -f "$sublet_work/$sublet_requeue_file"

# A task that its user has named has no number of its own.
SLURM_JOB_ID=${SUBLET_NAME#slurm-}
case $SLURM_JOB_ID in *[!0-9]* | 0*) SLURM_JOB_ID=$(($(echo "$SUBLET_NAME" | cksum | cut -d' ' -f1) % 1000000)) ;; esac
if [ -n "$SLURM_ARRAY_TASK_COUNT" ]; then
	export SLURM_ARRAY_JOB_ID="$SLURM_JOB_ID" SLURM_ARRAY_TASK_ID="$SUBLET_INDEX"
	SLURM_JOB_ID=$((SLURM_JOB_ID * 1000000000 + SUBLET_INDEX))
fi
# The list of nodes is where ranks look for each other, so it has the one name that holds on every member.
export SLURM_JOB_ID SLURM_JOBID="$SLURM_JOB_ID" SLURM_JOB_NODELIST=localhost SLURM_NODELIST=localhost \
	SLURMD_NODENAME="$SUBLET_MEMBER" SLURM_JOB_NUM_NODES=1 SLURM_NNODES=1 SLURM_NODEID=0 SLURM_PROCID=0 \
	SLURM_LOCALID=0 SLURM_CPUS_ON_NODE="$SUBLET_SLOTS" SLURM_JOB_CPUS_PER_NODE="$SUBLET_SLOTS"
[ "$SUBLET_ATTEMPT" -le 1 ] || export SLURM_RESTART_COUNT=$((SUBLET_ATTEMPT - 1))

if [ -n "$SUBLET_JOB_STDOUT" ]; then
	SUBLET_JOB_STDOUT=$(file_name "$SUBLET_JOB_STDOUT" 0 batch)
	SUBLET_JOB_STDERR=$(file_name "$SUBLET_JOB_STDERR" 0 batch)
	# Two streams would not keep their order.
	[ "$SUBLET_JOB_STDOUT" != "$SUBLET_JOB_STDERR" ] || exec 2>&1
fi
if [ -n "$sublet_writes_logs" ]; then
	mkdir -p "${SUBLET_JOB_STDOUT%/*}/" "${SUBLET_JOB_STDERR%/*}/"
	[ -n "$sublet_keeps_logs$SLURM_RESTART_COUNT" ] || : >"$SUBLET_JOB_STDOUT" 2>"$SUBLET_JOB_STDERR"
	exec >>"$SUBLET_JOB_STDOUT" 2>>"$SUBLET_JOB_STDERR"
fi
[ -z "$sublet_input" ] || exec <"$(file_name "$sublet_input" 0 batch)"

# A job may be due its signal from the start, and on a busy member it can take minutes to set up its handler.
is_ready_for_signal() {
	case $sublet_signal in USR*) ;; *) [ "$ran" -lt 3000 ] || return 0 ;; esac
	set -- $(processes "$whom")
	for pid; do
		caught=$(sed -n 's/^SigCgt:.*\(........\)$/\1/p' "/proc/$pid/status")
		[ $((0x0$caught >> (sublet_signal_number - 1) & 1)) = 1 ] || return
	done
	[ $# -gt 0 ]
}

# watch_job sends the signal of --signal, and carries out what is asked from outside. It counts hundredths of a second,
# and leaves out the jumps of a job that was parked or moved.
watch_job() {
	ran=0 last= ending=0 whom=steps request=$sublet_work/.sublet-request
	[ -z "$sublet_signal_batch" ] || whom=batch
	while sleep 1 && [ -d "$SUBLET_JOB_DIR" ]; do
		read -r now _ </proc/uptime
		now=${now%.*}${now#*.}
		passed=$((now - ${last:-now - 100})) last=$now
		ran=$((ran + (passed < 0 || passed > 1000 ? 100 : passed)))
		if [ -n "$sublet_signal" ] && [ -n "$SUBLET_TIME_LEFT" ] &&
			[ $((SUBLET_TIME_LEFT - ran / 100)) -le $((sublet_lead + 1)) ] && is_ready_for_signal; then
			send "$sublet_signal" "$whom"
			sublet_signal=
		fi
		if [ -s "$request" ] && mv "$request" "$SUBLET_JOB_DIR/request"; then
			while read -r what to; do
				if [ "$what" = requeue ]; then end_job requeue; else send "$what" "$to"; fi
			done <"$SUBLET_JOB_DIR/request"
		fi
		if [ -e "$SUBLET_JOB_DIR/requeue" ] || [ -e "$SUBLET_JOB_DIR/cancel" ]; then
			[ $((ending += 1)) -le 30 ] || send KILL full
		fi
	done
}
watch_job </dev/null >/dev/null 2>&1 &
sublet_watcher=$!

if [ -n "$sublet_step" ]; then
	set -- srun ${sublet_label:+--label} -- "$@"
elif [ -n "$sublet_script" ]; then
	set -- "$SUBLET_JOB_DIR/script" "$@"
fi
sh -c 'echo $$ >"$SUBLET_JOB_DIR/batch"; exec "$@"' slurm "$@"
sublet_code=$?
rm -f "$SUBLET_JOB_DIR/batch"

if [ -e "$SUBLET_JOB_DIR/requeue" ]; then
	while kill -0 $(processes steps) 2>/dev/null; do sleep 1; done
	touch "$sublet_work/$sublet_requeue_file"
	sublet_code=$sublet_requeue_code
fi
kill "$sublet_watcher"
rm -rf "$SUBLET_JOB_DIR"
exit "$sublet_code"
