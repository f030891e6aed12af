# These are Slurm's commands as a job finds them. A job has no credentials, so they act on it alone.
sublet_command=${0##*/}

refuse() {
	printf '%s: error: %s\n' "$sublet_command" "$*" >&2
	exit 1
}

check_own() {
	case $1 in
	"$SLURM_JOB_ID" | "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID") ;;
	*) refuse "inside a job, it can only name that job, which is $SLURM_JOB_ID; run it where the job was submitted" ;;
	esac
}

case $sublet_command/$1/$2 in
scontrol/requeue/*)
	check_own "$2"
	[ -n "$SUBLET_JOB_REQUEUES" ] || refuse "this job cannot be requeued, as it has --no-requeue or --retries"
	end_job requeue
	exit
	;;
scontrol/show/hostname*)
	echo "${3-$SLURM_JOB_NODELIST}" | tr , '\n'
	exit
	;;
scancel/*)
	check_own "$*"
	end_job cancel
	exit
	;;
srun/*) ;;
*) refuse "a job has no credentials, so it has only srun, scontrol requeue, scontrol show hostnames and scancel" ;;
esac

sublet_tasks=${SLURM_NTASKS-1} sublet_out= sublet_err= sublet_label=
sublet_append=$SUBLET_JOB_APPEND$SLURM_RESTART_COUNT
while [ $# -gt 0 ]; do
	case $1 in
	--) shift && break ;;
	-l | --label) sublet_label=1 && shift && continue ;;
	-[uvQKOs] | -K[01] | --unbuffered | --verbose | --quiet | --exclusive* | --exact | --overlap | --overcommit | \
		--oversubscribe | --kill-on-bad-exit* | --preserve-env) shift && continue ;;
	--pty | --multi-prog) refuse "$1 is not supported inside a job" ;;
	--*=*) sublet_name=${1%%=*} sublet_value=${1#*=} ;;
	-[!-]?*) sublet_value=${1#??} && sublet_name=${1%"$sublet_value"} ;;
	-?*) sublet_name=$1 sublet_value=$2 && { [ $# -gt 1 ] || refuse "$1 needs a value"; } && shift ;;
	*) break ;;
	esac
	shift
	case $sublet_name in
	-n | --ntasks | --ntasks-per-node) sublet_tasks=$sublet_value ;;
	-o | --output) sublet_out=$sublet_value ;;
	-e | --error) sublet_err=$sublet_value ;;
	-D | --chdir) cd "$sublet_value" || exit ;;
	--open-mode) [ "$sublet_value" != append ] || sublet_append=1 ;;
	-c | --cpus-per-task) export SLURM_CPUS_PER_TASK="$sublet_value" ;;
	-N | --nodes) [ "${sublet_value%%-*}" = 1 ] || refuse "a job has one node" ;;
	--mpi | --export)
		[ "$sublet_value" = none ] || [ "$sublet_value" = ALL ] ||
			refuse "$sublet_name=$sublet_value is not supported inside a job"
		;;
	-[JpAmwGW] | --job-name | --partition | --account | --distribution | --nodelist | --cpu[-_]bind | --gpu-bind | \
		--mem* | --gres* | --gpus* | --cpus-per-gpu | --hint | --threads-per-core | --wait) ;;
	*) refuse "$sublet_name is not supported inside a job" ;;
	esac
done
[ $# -gt 0 ] || refuse "no command is given"
case $sublet_tasks in '' | *[!0-9]* | 0*) refuse "$sublet_tasks is not a number of tasks" ;; esac
[ "$sublet_tasks" -le "${SLURM_NTASKS-$SUBLET_SLOTS}" ] || [ "$sublet_tasks" -le "$SUBLET_SLOTS" ] ||
	refuse "More processors requested than permitted; give the job --ntasks=$sublet_tasks"

sublet_step=0
while ! mkdir "$SUBLET_JOB_DIR/step.$sublet_step" 2>/dev/null; do
	[ -d "$SUBLET_JOB_DIR/step.$sublet_step" ] || refuse "the job has ended"
	sublet_step=$((sublet_step + 1))
done
export SLURM_STEP_ID="$sublet_step" SLURM_STEPID="$sublet_step" SLURM_NTASKS="$sublet_tasks" \
	SLURM_NPROCS="$sublet_tasks" SLURM_STEP_NUM_TASKS="$sublet_tasks" SLURM_STEP_NODELIST=localhost \
	SLURM_LAUNCH_NODE_IPADDR=127.0.0.1

# log_file PATTERN TASK OWN prints where a stream goes, or nothing if that is the job's own log, which grows at once.
log_file() {
	[ -z "$1" ] || set -- "$(file_name "$1" "$2" "$sublet_step")" "$3"
	[ -z "$1" ] || [ "$1" = "$2" ] || printf %s "$1"
}

# run_task TASK COMMAND... leaves the task's exit code in the step's directory.
run_task() (
	export SLURM_PROCID="$1" SLURM_LOCALID="$1"
	shift
	sublet_file=$(log_file "$sublet_out" "$SLURM_PROCID" "$SUBLET_JOB_STDOUT")
	[ -z "$sublet_file" ] || exec >>"$sublet_file"
	sublet_file=$(log_file "$sublet_err" "$SLURM_PROCID" "$SUBLET_JOB_STDERR")
	[ -z "$sublet_file" ] || exec 2>>"$sublet_file"
	[ -n "$sublet_err" ] || [ -z "$sublet_out" ] || exec 2>&1
	sublet_file=$SUBLET_JOB_DIR/task.$sublet_step.$SLURM_PROCID
	sh -c 'echo $$ >"$1"; shift; exec "$@"' srun "$sublet_file" "$@"
	echo $? >>"$SUBLET_JOB_DIR/step.$sublet_step/codes"
	rm -f "$sublet_file"
)

labelled() {
	if [ -n "$sublet_label" ]; then run_task "$@" | sed -u "s/^/$1: /"; else run_task "$@"; fi
}

# Tasks may share a file, so all are emptied before any starts.
for sublet_task in $(seq 0 $((sublet_tasks - 1))); do
	for sublet_file in "$(log_file "$sublet_out" "$sublet_task" "$SUBLET_JOB_STDOUT")" \
		"$(log_file "$sublet_err" "$sublet_task" "$SUBLET_JOB_STDERR")"; do
		[ -z "$sublet_file" ] || [ -n "$sublet_append" ] || : >"$sublet_file"
	done
done
for sublet_task in $(seq 1 $((sublet_tasks - 1))); do labelled "$sublet_task" "$@" & done
labelled 0 "$@"
wait
set -- $(sort -rn "$SUBLET_JOB_DIR/step.$sublet_step/codes")
[ $# = "$sublet_tasks" ] || refuse "a task could not be started"
exit "$1"
