package audit

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.mongodb.org/mongo-driver/v2/bson"
	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/role"
)

const (
	collectionName    = "auditLog"
	defaultDatabase   = "weir"
	mongoTimeout      = 8 * time.Second
	disconnectTimeout = time.Second
	duplicateKeyCode  = 11000
)

// isWeirRecord selects Weir's records, since the collection may hold another program's documents too.
var isWeirRecord = bson.D{{Key: "id", Value: bson.M{"$exists": true}}, {Key: "count", Value: bson.M{"$exists": true}}}

var oldestFirst = bson.D{{Key: "timestamp", Value: 1}, {Key: "_id", Value: 1}}

// Mongo is the sink that writes to the collection auditLog. A record's id is also its _id, so any
// number of processes may share the work and none can write a record twice.
type Mongo struct {
	uri, database string
	// connected is closed once collection is set.
	connected  chan struct{}
	collection *mongo.Collection
}

type document struct {
	Key    string          `bson:"_id"`
	Record auditlog.Record `bson:",inline"`
}

// NewMongo checks the URI. It waits neither for DNS nor for the server, which [Mongo.Consume] does.
func NewMongo(uri string) (*Mongo, error) {
	uri = strings.TrimSpace(uri)
	database, err := checkMongoURI(uri)
	if err != nil {
		return nil, err
	}
	return &Mongo{uri: uri, database: database, connected: make(chan struct{})}, nil
}

// Consume implements [Sink].
func (m *Mongo) Consume(ctx context.Context, in *Intake) error {
	var client *mongo.Client
	err := in.retryUntilDone(ctx, func() (err error) {
		client, err = dialMongo(ctx, m.uri)
		return err
	})
	if err != nil {
		return role.UnlessStopped(ctx, err)
	}
	defer disconnect(client)
	m.collection = client.Database(m.database).Collection(collectionName)
	close(m.connected)

	ctx, cancel := context.WithCancel(ctx)
	var indexing sync.WaitGroup
	defer indexing.Wait()
	defer cancel()
	indexing.Go(func() { m.createIndex(ctx, in.log) })

	return in.events.Share(ctx, feed.Durable{Name: "audit-mongo"}, func(ctx context.Context, batch []feed.Message) error {
		records := in.entries(ctx, batch)
		if len(records) == 0 {
			return nil
		}
		return in.retryUntilDone(ctx, func() error {
			written, err := m.insert(ctx, records)
			if err == nil {
				in.written.Add(float64(written))
			}
			return err
		})
	})
}

// insert stores the records, and says how many of them were new.
func (m *Mongo) insert(ctx context.Context, records []entry) (written int, err error) {
	ctx, cancel := context.WithTimeout(ctx, mongoTimeout)
	defer cancel()
	documents := make([]document, len(records))
	for i, record := range records {
		documents[i] = document{record.ID, record.Record}
	}
	_, err = m.collection.InsertMany(ctx, documents, options.InsertMany().SetOrdered(false))
	failed, ok := errors.AsType[mongo.BulkWriteException](err)
	if !ok || failed.WriteConcernError != nil {
		return len(records), err
	}
	for _, refusal := range failed.WriteErrors {
		// Only a clash on _id means that the record is there already. A clash on a unique index that
		// someone else has added means that it was refused.
		if refusal.Code != duplicateKeyCode || !strings.Contains(refusal.Message, " index: _id_ ") {
			return 0, refusal
		}
	}
	return len(records) - len(failed.WriteErrors), nil
}

func (m *Mongo) createIndex(ctx context.Context, log *zap.Logger) {
	_, err := m.collection.Indexes().CreateOne(ctx, mongo.IndexModel{
		Keys: oldestFirst, Options: options.Index().SetName("weir_v1").SetPartialFilterExpression(isWeirRecord),
	})
	if err != nil && ctx.Err() == nil {
		log.Warn("the audit log has no index, so searching it will be slow", zap.Error(err))
	}
}

// Search implements [Sink]. Records come in the order of their timestamps.
func (m *Mongo) Search(ctx context.Context, query auditlog.Query) (auditlog.Page, error) {
	page := auditlog.Page{Records: []auditlog.Record{}}
	filter, err := mongoFilter(query)
	if err != nil {
		return page, err
	}
	select {
	case <-m.connected:
	case <-ctx.Done():
		return page, errors.New("MongoDB has not been reached yet")
	}
	cursor, err := m.collection.Find(ctx, filter, options.Find().SetSort(oldestFirst).SetLimit(auditlog.MaxPageRecords))
	if err != nil {
		return page, fmt.Errorf("MongoDB: %w", err)
	}
	defer cursor.Close(ctx)
	for cursor.Next(ctx) {
		var found document
		if err := cursor.Decode(&found); err != nil {
			return page, fmt.Errorf("MongoDB: %w", err)
		}
		if page.Add(found.Record) {
			page.Next = fmt.Sprintf("%d/%s", found.Record.Timestamp.UnixMilli(), found.Key)
			break
		}
	}
	return page, cursor.Err()
}

func principalFilter(who auditlog.Who) bson.M {
	either := bson.A{bson.M{"principal": bson.M{"$in": who.Principals()}}}
	if who.User != "" {
		either = append(either, bson.M{"personId": who.User, "principal": bson.M{"$exists": false}}) // A record of the first release.
	} else {
		either = append(either, bson.M{"addressFingerprint": who.Fingerprint}, bson.M{"accountFingerprint": who.Fingerprint})
	}
	return bson.M{"$or": either}
}

func mongoFilter(query auditlog.Query) (bson.M, error) {
	all := bson.A{isWeirRecord, bson.M{"action": bson.M{"$in": auditlog.Actions}}, bson.M{"timestamp": bson.M{"$gte": query.Since}}}
	for field, value := range map[string]string{"tenantId": query.Tenant, "personId": query.Person, "action": query.Action, "rule": query.Rule} {
		if value != "" {
			all = append(all, bson.M{field: value})
		}
	}
	if query.Principal != "" {
		all = append(all, principalFilter(query.Who))
	}
	if !query.Until.IsZero() {
		all = append(all, bson.M{"timestamp": bson.M{"$lt": query.Until}})
	}
	if query.After != "" {
		// The cursor is the timestamp and the _id of the last record of the page before.
		number, id, _ := strings.Cut(query.After, "/")
		millis, err := strconv.ParseInt(number, 10, 64)
		if err != nil {
			return nil, auditlog.ErrBadCursor
		}
		last := time.UnixMilli(millis)
		all = append(all, bson.M{"timestamp": bson.M{"$gte": last}},
			bson.M{"$or": bson.A{bson.M{"timestamp": bson.M{"$gt": last}}, bson.M{"_id": bson.M{"$gt": id}}}})
	}
	return bson.M{"$and": all}, nil
}
