package cli

import (
	"embed"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// The main help fits a terminal of 80 by 24. A command's has more room, since flags take a third of each line.
const screenWidth, commandWidth = 80, 120

// everydayCommands are described in the main help, which only names the others.
var everydayCommands = []string{"run", "ps", "logs", "why", "get", "reclaim", "demo"}

// topics are the pages of `sublet help TOPIC`, which the reference also holds.
//
//go:embed topics
var topics embed.FS

// Topics returns the names of the help's topics.
func Topics() (names []string) {
	files, _ := topics.ReadDir("topics") // It is embedded.
	for _, file := range files {
		names = append(names, strings.TrimSuffix(file.Name(), ".md"))
	}
	return names
}

// Topic returns a topic's text, which is Markdown, or "" if there is none of that name.
func Topic(name string) string {
	text, _ := topics.ReadFile("topics/" + name + ".md")
	return string(text)
}

const everydayFlags = "everyday flags"

// Everyday has a command's --help describe only these flags, and name the others. `sublet help COMMAND` has them all.
func Everyday(cmd *cobra.Command, flags ...string) {
	cmd.Annotations = map[string]string{everydayFlags: strings.Join(flags, " ")}
}

func helpCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "help [COMMAND|TOPIC]", Short: "Describe a command with all its flags, or a topic"}
	all := cmd.Flags().BoolP("all", "a", false, "list every command with what it does")
	cmd.ValidArgsFunction = func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		parent, _, _ := cmd.Root().Find(args) // It returns the last that it knows.
		names := Map(available(parent), (*cobra.Command).Name)
		if len(args) == 0 {
			names = append(names, Topics()...)
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 1 && Topic(args[0]) != "" {
			return show(cmd, Topic(args[0]))
		}
		about, rest, err := cmd.Root().Find(args)
		switch {
		case err != nil:
			return err
		case len(rest) > 0 && about.HasSubCommands():
			// `help NONSENSE` is refused as NONSENSE itself is.
			return about.RunE(about, rest)
		case about.HasParent() || *all:
			return show(cmd, commandHelp(about, true))
		}
		return show(cmd, mainHelp(about))
	}
	return cmd
}

func show(cmd *cobra.Command, text string) error {
	_, err := fmt.Fprint(cmd.OutOrStdout(), text)
	return err
}

func showHelp(cmd *cobra.Command, _ []string) {
	text := mainHelp(cmd.Root())
	if cmd.HasParent() {
		text = commandHelp(cmd, false)
	}
	_ = show(cmd, text) // Cobra's help has no way to fail.
}

func available(parent *cobra.Command) []*cobra.Command {
	unlisted := func(cmd *cobra.Command) bool { return !cmd.IsAvailableCommand() }
	return slices.DeleteFunc(slices.Clone(parent.Commands()), unlisted)
}

func mainHelp(root *cobra.Command) string {
	out := wrap("", root.Short, screenWidth) + "\n"
	commands := available(root)
	for _, name := range everydayCommands {
		if i := slices.IndexFunc(commands, func(c *cobra.Command) bool { return c.Name() == name }); i >= 0 {
			out += wrap(fmt.Sprintf("  %-10s ", name), commands[i].Short, screenWidth)
			commands = slices.Delete(commands, i, i+1)
		}
	}
	out += "\n"
	for _, group := range root.Groups() {
		var names []string
		for _, cmd := range commands {
			if cmd.GroupID == group.ID {
				names = append(names, cmd.Name())
			}
		}
		if len(names) > 0 {
			out += wrap(fmt.Sprintf("%-12s ", group.Title), strings.Join(names, " "), screenWidth)
		}
	}
	return out + wrap("Help topics: ", strings.Join(Topics(), " "), screenWidth) +
		"\nSee `sublet help COMMAND`, `sublet help TOPIC` or `sublet help --all`.\n"
}

func commandHelp(cmd *cobra.Command, allFlags bool) string {
	var out strings.Builder
	for paragraph := range strings.Lines(About(cmd)) {
		// A line that fits keeps its spaces, which may be laying out a table or an example.
		if paragraph = strings.TrimSuffix(paragraph, "\n"); len(paragraph) <= commandWidth {
			out.WriteString(paragraph + "\n")
		} else {
			out.WriteString(wrap("", paragraph, commandWidth))
		}
	}
	out.WriteString("\nUsage:\n  " + Synopsis(cmd) + "\n")
	if len(cmd.Aliases) > 0 {
		out.WriteString("\nAliases:\n  " + cmd.NameAndAliases() + "\n")
	}
	if cmd.HasExample() {
		out.WriteString("\nExamples:\n" + cmd.Example + "\n")
	}
	for _, group := range append([]*cobra.Group{{Title: "Commands:"}}, cmd.Groups()...) {
		heading := "\n" + group.Title + "\n"
		for _, sub := range available(cmd) {
			if sub.GroupID == group.ID {
				out.WriteString(heading + wrap(fmt.Sprintf("  %-11s ", sub.Name()), sub.Short, commandWidth))
				heading = ""
			}
		}
	}
	return out.String() + flagHelp(cmd, allFlags)
}

func flagHelp(cmd *cobra.Command, all bool) (out string) {
	everyday := strings.Fields(cmd.Annotations[everydayFlags])
	described, others := pflag.NewFlagSet("", pflag.ContinueOnError), []string{}
	described.SortFlags = false
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		switch {
		case flag.Hidden || flag.Name == "help":
		case all || len(everyday) == 0 || slices.Contains(everyday, flag.Name):
			described.AddFlag(flag)
		default:
			others = append(others, "--"+flag.Name)
		}
	})
	if described.HasFlags() {
		out = "\nFlags:\n" + described.FlagUsagesWrapped(commandWidth)
	}
	if len(others) > 0 {
		out += fmt.Sprintf("\nMore flags, which `%s help %s` describes:\n", cmd.Root().Name(), cmd.Name()) +
			wrap("  ", strings.Join(others, " "), commandWidth)
	}
	return out
}

// About returns all that a command says of itself, with each paragraph on one line.
func About(cmd *cobra.Command) string {
	if cmd.Long != "" {
		return strings.TrimSpace(cmd.Long)
	}
	return strings.TrimSuffix(cmd.Short, ".") + "."
}

// Synopsis returns how a command is typed.
func Synopsis(cmd *cobra.Command) string {
	if cmd.HasAvailableSubCommands() {
		return cmd.CommandPath() + " [COMMAND]"
	}
	return cmd.UseLine()
}

// wrap breaks a text into lines, of which the first starts with a label and the rest with as many spaces.
func wrap(label, text string, width int) string {
	lines := []string{label}
	for word := range strings.FieldsSeq(text) {
		if last := len(lines) - 1; len(lines[last]) > len(label) && len(lines[last])+len(word) > width {
			lines[last] = strings.TrimRight(lines[last], " ")
			lines = append(lines, strings.Repeat(" ", len(label)))
		}
		lines[len(lines)-1] += word + " "
	}
	return strings.TrimRight(strings.Join(lines, "\n"), " ") + "\n"
}
