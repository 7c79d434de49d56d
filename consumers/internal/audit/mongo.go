package audit

import (
	"cmp"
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
	"go.mongodb.org/mongo-driver/v2/mongo/writeconcern"
	"go.mongodb.org/mongo-driver/v2/x/mongo/driver/connstring"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/feed"
)

const (
	collectionName  = "auditLog"
	defaultDatabase = "weir"
	mongoTimeout    = 8 * time.Second
	duplicateKey    = 11000
)

// ours tells Weir's records from the others in a collection that it shares with the platform.
var ours = bson.D{{Key: "id", Value: bson.M{"$exists": true}}, {Key: "count", Value: bson.M{"$exists": true}}}

var oldestFirst = bson.D{{Key: "timestamp", Value: 1}, {Key: "_id", Value: 1}}

// Mongo is the sink that writes to the collection auditLog. A record's id is also its _id, so any
// number of processes may share the work and none can write a record twice.
type Mongo struct{ collection *mongo.Collection }

type document struct {
	Key    string          `bson:"_id"`
	Record auditlog.Record `bson:",inline"`
}

// OpenMongo checks the URI, and does not wait for the server.
func OpenMongo(uri string) (*Mongo, error) {
	uri = strings.TrimSpace(uri)
	parsed, err := connstring.ParseAndValidate(uri)
	if err != nil {
		return nil, err
	}
	client, err := mongo.Connect(options.Client().
		SetAppName("weir").
		ApplyURI(uri).
		SetBSONOptions(&options.BSONOptions{UseJSONStructTags: true}).
		SetWriteConcern(&writeconcern.WriteConcern{W: writeconcern.WCMajority, Journal: new(true)}))
	if err != nil {
		return nil, err
	}
	return &Mongo{client.Database(cmp.Or(parsed.Database, defaultDatabase)).Collection(collectionName)}, nil
}

// Close ends the connections.
func (m *Mongo) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = m.collection.Database().Client().Disconnect(ctx) // Nothing that was acknowledged is still unwritten.
}

// Consume implements [Sink].
func (m *Mongo) Consume(ctx context.Context, in *Intake) error {
	ctx, cancel := context.WithCancel(ctx)
	var indexing sync.WaitGroup
	defer indexing.Wait()
	defer cancel()
	index := sync.OnceFunc(func() { indexing.Go(func() { m.index(ctx, in.log) }) })

	return in.events.Share(ctx, feed.Durable{Name: "audit-mongo"}, func(ctx context.Context, batch []feed.Message) error {
		records, err := in.records(ctx, batch)
		if err != nil || len(records) == 0 {
			return err
		}
		return in.insist(ctx, func() error {
			written, err := m.insert(ctx, records)
			if err == nil {
				in.written.Add(float64(written))
				index()
			}
			return err
		})
	})
}

func (m *Mongo) insert(ctx context.Context, records []auditlog.Record) (written int, err error) {
	ctx, cancel := context.WithTimeout(ctx, mongoTimeout)
	defer cancel()
	documents := make([]document, len(records))
	for i, record := range records {
		documents[i] = document{record.ID, record}
	}
	_, err = m.collection.InsertMany(ctx, documents, options.InsertMany().SetOrdered(false))
	failed, ok := errors.AsType[mongo.BulkWriteException](err)
	if !ok || failed.WriteConcernError != nil {
		return len(records), err
	}
	for _, refusal := range failed.WriteErrors {
		// A clash on a unique index of the platform's own is a record refused, not one already there.
		if refusal.Code != duplicateKey || !strings.Contains(refusal.Message, " index: _id_ ") {
			return 0, refusal
		}
	}
	return len(records) - len(failed.WriteErrors), nil
}

func (m *Mongo) index(ctx context.Context, log *zap.Logger) {
	_, err := m.collection.Indexes().CreateOne(ctx, mongo.IndexModel{
		Keys: oldestFirst, Options: options.Index().SetName("weir_v1").SetPartialFilterExpression(ours),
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

func mongoFilter(query auditlog.Query) (bson.M, error) {
	all := bson.A{ours, bson.M{"action": bson.M{"$in": auditlog.Actions}}, bson.M{"timestamp": bson.M{"$gte": query.Since}}}
	for field, value := range map[string]string{"tenantId": query.Tenant, "personId": query.Person, "action": query.Action} {
		if value != "" {
			all = append(all, bson.M{field: value})
		}
	}
	if !query.Until.IsZero() {
		all = append(all, bson.M{"timestamp": bson.M{"$lt": query.Until}})
	}
	if query.After != "" {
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
