package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.mongodb.org/mongo-driver/v2/mongo"
	"go.mongodb.org/mongo-driver/v2/mongo/options"
	"go.mongodb.org/mongo-driver/v2/mongo/writeconcern"
	"go.mongodb.org/mongo-driver/v2/x/mongo/driver/connstring"

	"github.com/weir/weir/internal/secreturl"
)

const srvScheme = "mongodb+srv://"

// srvOptions matches the names of the options that only a URI with srvScheme may have.
var srvOptions = regexp.MustCompile(`(?i)\b(srvMaxHosts|srvServiceName)=`)

// checkMongoURI returns the database that a URI names. It asks no DNS server, and its errors hold
// no part of the URI.
func checkMongoURI(uri string) (database string, err error) {
	// The driver ends the password at the first @. If the password has another, the driver takes its
	// remainder for the host, and would print that when it fails to connect.
	if _, afterPassword, found := strings.Cut(uri, "@"); found {
		hosts, _, _ := strings.Cut(afterPassword, "/")
		if strings.Contains(hosts, "@") || errors.Is(secreturl.Check(afterPassword), secreturl.ErrUnescaped) {
			return "", secreturl.ErrUnescaped
		}
	}
	// The driver looks up a mongodb+srv name while it parses, so it is shown a plain URI instead.
	plain := uri
	rest, isSRV := strings.CutPrefix(uri, srvScheme)
	if isSRV {
		plain = "mongodb://" + srvOptions.ReplaceAllString(rest, "unchecked=")
	}
	parsed, err := connstring.ParseAndValidate(plain)
	switch {
	case !strings.HasPrefix(plain, "mongodb://"):
		return "", errors.New("must start with mongodb:// or " + srvScheme)
	case errors.Is(err, connstring.ErrInvalidConnString):
		return "", cmp.Or(secreturl.Check(uri), errors.New("must be mongodb://USER:PASSWORD@HOST/DATABASE?OPTIONS, with a : in the password written as %3A"))
	case err != nil:
		return "", err
	case isSRV && (len(parsed.Hosts) > 1 || strings.Contains(parsed.Hosts[0], ":")):
		return "", errors.New(srvScheme + " takes one host name, with no port")
	}
	// This reads the certificate files that the URI names.
	return cmp.Or(parsed.Database, defaultDatabase), options.Client().ApplyURI(plain).Validate()
}

// dialMongo returns a client whose server has answered. A client that fails is not kept, because the
// driver reads the DNS record with a name's options only once, and ignores a failure to read it.
func dialMongo(ctx context.Context, uri string) (*mongo.Client, error) {
	// A lookup cannot be cancelled, so it is left to finish by itself if the role is stopped.
	resolved := make(chan *options.ClientOptions, 1)
	go func() { resolved <- options.Client().SetAppName("weir").ApplyURI(uri) }()
	var settings *options.ClientOptions
	select {
	case settings = <-resolved:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	client, err := mongo.Connect(settings.
		SetBSONOptions(&options.BSONOptions{UseJSONStructTags: true}).
		SetWriteConcern(&writeconcern.WriteConcern{W: writeconcern.WCMajority, Journal: new(true)}))
	if errors.Is(err, connstring.ErrInvalidConnString) {
		// The URI has been checked, so this can only be the driver's word for a failed lookup.
		return nil, fmt.Errorf("DNS gives no usable SRV record for %s", secreturl.Redact(uri))
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, mongoTimeout)
	defer cancel()
	if err := client.Ping(ctx, nil); err != nil {
		disconnect(client)
		return nil, err
	}
	return client, nil
}

func disconnect(client *mongo.Client) {
	ctx, cancel := context.WithTimeout(context.Background(), disconnectTimeout)
	defer cancel()
	_ = client.Disconnect(ctx) // Every event that was acknowledged has been written already.
}
