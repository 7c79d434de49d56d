package main

import (
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/testenv"
)

func TestAMisspeltVariableIsReported(t *testing.T) {
	parser := kong.Must(new(commands), kong.DefaultEnvars("WEIR"), kong.Vars{"default_nats": ""})
	serve, err := parser.Parse([]string{"serve"})
	testenv.Must(t, err)
	var out strings.Builder
	warnOfMisspeltVariables(&out, serve.Flags(), []string{
		"WEIR_TLS_CRT=x", "WEIR_redis=secret", "WEIR_REDIS_FLIE=x",
		"WEIR_TLS_KEY=x", "WEIR_REDIS_FILE=x", "WEIR_BY=ada", "WEIR_SERVICE_HOST=x", "WEIR_PORT=tcp://x", "WEIR_TEST_REQUIRE=x", "REDIS=x",
	})
	const want = `weir: warning: WEIR_TLS_CRT is ignored; did you mean WEIR_TLS_CERT?
weir: warning: WEIR_redis is ignored; did you mean WEIR_REDIS?
weir: warning: WEIR_REDIS_FLIE is ignored; did you mean WEIR_REDIS_FILE?
`
	if out.String() != want {
		t.Errorf("got:\n%s", &out)
	}
}
