package warmpool

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	historyFormat = 1
	// maxRecordBytes stays under one message.
	maxRecordBytes = 960 << 10
	storeWithin    = 5 * time.Second
)

// store keeps one record for each source in the bucket ci.
type store struct{ js jetstream.JetStream }

func (k sourceKey) storedAs() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %d", k.url, k.name, k.secret, k.group))
	return fmt.Sprintf("%s_%x", k.keyspace, sum[:12])
}

// load takes a damaged record for none, since GitHub has the jobs too.
func (s *store) load(ctx context.Context, key sourceKey) (*pb.CiHistory, error) {
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	bucket, err := bus.Bucket(ctx, s.js, bus.CIBucket)
	if err != nil {
		return nil, err
	}
	record := &pb.CiHistory{}
	switch entry, err := bucket.Get(ctx, key.storedAs()); {
	case errors.Is(err, jetstream.ErrKeyNotFound):
	case err != nil:
		return nil, err
	case proto.Unmarshal(entry.Value(), record) != nil:
		record.Reset()
	case record.GetFormat() > historyFormat:
		return nil, fmt.Errorf("it has format %d, and this release reads only %d; run a newer warm-pool service",
			record.GetFormat(), historyFormat)
	}
	return record, nil
}

func (s *store) save(ctx context.Context, key sourceKey, record *pb.CiHistory) error {
	ctx, cancel := context.WithTimeout(ctx, storeWithin)
	defer cancel()
	data, err := proto.Marshal(record)
	if err != nil {
		return err
	}
	bucket, err := bus.Bucket(ctx, s.js, bus.CIBucket)
	if err == nil {
		_, err = bucket.Put(ctx, key.storedAs(), data)
	}
	return err
}

// record leaves out the oldest jobs if not all fit.
func (src *source) record() *pb.CiHistory {
	// framing is the most that an element's tag and length take.
	const framing = 4
	if h := &src.history; h.read && !src.polls.from.IsZero() {
		h.readThrough = src.polls.from
	}
	record := &pb.CiHistory{Format: historyFormat, ReadThrough: timestamppb.New(src.history.readThrough)}
	for _, rerun := range src.reruns.all {
		record.Reruns = append(record.Reruns, proto.CloneOf(rerun))
	}
	size, kinds := proto.Size(record), map[[4]string]uint32{}
	for _, j := range src.jobs.trim(time.Now()) {
		if j.Unneeded {
			continue
		}
		key := [4]string{j.Repository, j.Workflow, strings.Join(j.Labels, "\x00"), j.pool}
		var kind *pb.CiKind
		if _, known := kinds[key]; !known {
			kind, kinds[key] = &pb.CiKind{Repository: j.Repository, Workflow: j.Workflow, Labels: j.Labels, Pool: j.pool},
				uint32(len(kinds))
			size += proto.Size(kind) + framing
		}
		row := &pb.CiJob{
			Id: j.ID, Run: j.Run, Attempt: j.Attempt, QueuedUnixMs: j.queuedAt.UnixMilli(), Kind: kinds[key],
			FoundRunner: j.foundRunner,
		}
		if j.pool != "" {
			row.WaitedMs = j.Waited.Milliseconds()
		}
		if size += proto.Size(row) + framing; size > maxRecordBytes {
			break
		}
		if record.Jobs = append(record.Jobs, row); kind != nil {
			record.Kinds = append(record.Kinds, kind)
		}
	}
	return record
}

// restore adds a record to what has been seen meanwhile.
// A stored job has no state, so it is no demand until GitHub says so.
func (src *source) restore(record *pb.CiHistory) {
	src.history.readThrough, src.reruns.all = record.GetReadThrough().AsTime(), record.GetReruns()
	for _, row := range record.GetJobs() {
		if int(row.GetKind()) >= len(record.GetKinds()) {
			continue
		}
		kind, j := record.GetKinds()[row.GetKind()], src.jobs.all[row.GetId()]
		if j == nil {
			j = &job{Job: actions.Job{
				ID: row.GetId(), Run: row.GetRun(), Attempt: row.GetAttempt(), Repository: kind.GetRepository(),
				Workflow: kind.GetWorkflow(), Labels: kind.GetLabels(),
			}}
			src.jobs.all[j.ID] = j
		}
		if j.queuedAt = time.UnixMilli(row.GetQueuedUnixMs()); kind.GetPool() != "" {
			j.pool, j.foundRunner, j.Waited =
				kind.GetPool(), row.GetFoundRunner(), time.Duration(row.GetWaitedMs())*time.Millisecond
		}
		src.forecastFrom(j)
	}
	src.learn()
}
