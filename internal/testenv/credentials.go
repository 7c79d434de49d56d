package testenv

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"
)

// NewCredentials writes a user's credentials file, and returns it with the options that make a NATS
// server trust that user's operator and nobody else.
func NewCredentials(t testing.TB) (file string, configure func(*server.Options)) {
	t.Helper()
	newKey := func(create func() (nkeys.KeyPair, error)) (nkeys.KeyPair, string) {
		pair, err := create()
		Must(t, err)
		public, err := pair.PublicKey()
		Must(t, err)
		return pair, public
	}
	sign := func(claims jwt.Claims, signer nkeys.KeyPair) string {
		signed, err := claims.Encode(signer)
		Must(t, err)
		return signed
	}
	operator, operatorID := newKey(nkeys.CreateOperator)
	account, accountID := newKey(nkeys.CreateAccount)
	_, systemID := newKey(nkeys.CreateAccount)
	user, userID := newKey(nkeys.CreateUser)

	withJetStream, accounts := jwt.NewAccountClaims(accountID), new(server.MemAccResolver)
	withJetStream.Limits.DiskStorage, withJetStream.Limits.MemoryStorage = jwt.NoLimit, jwt.NoLimit
	Must(t, accounts.Store(accountID, sign(withJetStream, operator)))
	Must(t, accounts.Store(systemID, sign(jwt.NewAccountClaims(systemID), operator)))

	seed, err := user.Seed()
	Must(t, err)
	text, err := jwt.FormatUserConfig(sign(jwt.NewUserClaims(userID), account), seed)
	Must(t, err)
	file = filepath.Join(t.TempDir(), "user.creds")
	Must(t, os.WriteFile(file, text, 0o600))
	return file, func(o *server.Options) {
		o.TrustedKeys, o.AccountResolver, o.SystemAccount = []string{operatorID}, accounts, systemID
	}
}
