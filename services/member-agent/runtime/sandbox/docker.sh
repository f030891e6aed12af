# The engine looks a volume's source up outside the guest's view, where the working directory's path is the original's,
# or nothing. This passes the real one instead. sublet sets $docker, and each seen path with its real one, above.

# outside sets $path to the real form of $1, in which a path is followed by nothing or by one of / : ,
outside() {
	path=$1
	case $path in .[/:,]* | .) path=$(pwd -P)${path#.} ;; esac
	case $path/ in
	"$seen_work"[/:,]*) path=$real_work${path#"$seen_work"} ;;
	"$seen_home"[/:,]*) path=$real_home${path#"$seen_home"} ;;
	"$seen_user"[/:,]*) path=$real_user${path#"$seen_user"} ;;
	esac
}

flag=
for argument; do
	shift
	case $flag=$argument in
	-v=*:* | --volume=*:*) outside "$argument" && argument=$path ;;
	*=-v=*:* | *=--volume=*:*) outside "${argument#*=}" && argument=${argument%%=*}=$path ;;
	--mount=* | *=--mount=*)
		for key in source= src=; do
			case $argument in *"$key"*) outside "${argument#*"$key"}" && argument=${argument%%"$key"*}$key$path ;; esac
		done
		;;
	esac
	flag=$argument
	set -- "$@" "$argument"
done
exec "$docker" "$@"
