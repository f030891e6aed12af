# This begins both of the other scripts.

# file_name PATTERN TASK STEP prints the absolute path that one of Slurm's patterns stands for.
file_name() (
	rest=$1 name=
	while case $rest in *%*) ;; *) false ;; esac do
		name=$name${rest%%\%*} rest=${rest#*%}
		width=${rest%%[!0-9]*}
		rest=${rest#"$width"}
		letter=${rest%"${rest#?}"}
		rest=${rest#?}
		case $letter in
		A) number=${SLURM_ARRAY_JOB_ID-$SLURM_JOB_ID} ;;
		a) number=${SLURM_ARRAY_TASK_ID-4294967294} ;;
		j | J) number=$SLURM_JOB_ID ;;
		n) number=0 ;;
		t) number=$2 ;;
		*) number= ;;
		esac
		case $letter in
		%) name=$name% ;;
		N) name=$name$SLURMD_NODENAME ;;
		s) name=$name$3 ;;
		u) name=$name$SLURM_JOB_USER ;;
		x) name=$name$SLURM_JOB_NAME ;;
		[AajJnt]) name=$name$(printf "%0${width}d" "$number") ;;
		*) name=$name%$width$letter ;;
		esac
	done
	case $name$rest in /*) ;; *) name=$PWD/${name#./} ;; esac
	printf %s "$name$rest"
)

# processes steps|batch|full lists what srun has started, the script's shell, or both.
processes() {
	[ "$1" = batch ] || cat "$SUBLET_JOB_DIR"/task.* 2>/dev/null
	[ "$1" = steps ] || cat "$SUBLET_JOB_DIR/batch" 2>/dev/null
}

# send SIGNAL steps|batch|full
send() {
	for sublet_pid in $(processes "$2"); do kill -s "$1" "$sublet_pid" 2>/dev/null; done
	return 0
}

# end_job requeue|cancel
end_job() {
	: >"$SUBLET_JOB_DIR/$1"
	send TERM full
}
