package bus

// WhoAmI is answered by the leader, and SignIn by the dashboard.
const (
	WhoAmI = "whoami"
	SignIn = "signin"
)

// DashboardInbox is the part of a user's inbox in which the dashboard hears the answers to what it asks for them.
func DashboardInbox(user string) string { return Inbox(user) + ".dashboard" }

// Owner is the subject of a caller's orders to a member that they own.
func Owner(caller, member string) string { return "sublet.owner." + caller + "." + member }

// OwnerInbox is the part of a caller's inbox in which one member answers those.
func OwnerInbox(caller, member string) string { return Inbox(caller) + ".owner." + member }
