package control

import "time"

// The limits that the stories rely on. The packages that enforce them keep their own.
const (
	maxSecretsPerKeyspace      = 256
	maxInvitationsByUser       = 8
	invitationLastsAtMost      = 90 * 24 * time.Hour
	storeReportLasts           = 10 * time.Second
	maxReceiptBytes            = 32 << 20
	keepReceiptsFor            = 2 * time.Minute
	firstPause, leastFailures  = time.Minute, 5
	listenFor                  = 3 * time.Second
	gatherFor, gatherPerMember = time.Second, 2 * time.Millisecond
	leastLate                  = 10
	masterPorts                = 2700
	lighterFor                 = 15 * time.Second
	sourceLost                 = "the source was lost before the target had everything"
)
