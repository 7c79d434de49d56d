package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/testenv"
)

func secretFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "secret")
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func serveParser(command *serveCommand) *kong.Kong {
	return kong.Must(command, kong.DefaultEnvars("WEIR"), kong.Resolvers(kong.ResolverFunc(valueFromFile)))
}

func TestEveryFlagThatCanHoldASecretIsReadFromAFile(t *testing.T) {
	soundsSecret := regexp.MustCompile(`secret|token|password|key|URL|URI`)
	parser := serveParser(new(serveCommand))
	secrets := slices.DeleteFunc(slices.Clone(parser.Model.Flags), func(flag *kong.Flag) bool {
		return flag.PlaceHolder == "FILE" || !soundsSecret.MatchString(flag.Name+flag.PlaceHolder)
	})
	if len(secrets) < 10 {
		t.Fatalf("found only %d secret flags", len(secrets))
	}
	for _, flag := range secrets {
		t.Setenv("WEIR_"+strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))+"_FILE", secretFile(t, "of-"+flag.Name+"\n"))
	}
	_, err := parser.Parse(nil)
	testenv.Must(t, err)
	for _, flag := range secrets {
		if got := strings.Trim(fmt.Sprint(flag.Target.Interface()), "[]"); got != "of-"+flag.Name {
			t.Errorf("--%s is %q", flag.Name, got)
		}
	}
}

func TestASecretFileIsReadAsEditorsSaveIt(t *testing.T) {
	for _, text := range []string{"a, b=", "a, b=\n", "a, b=\r\n", "\ufeffa, b=\r\n\r\n", "\n  a, b= \t\n"} {
		t.Setenv("WEIR_NATS_PASSWORD_FILE", secretFile(t, text))
		t.Setenv("WEIR_ALERTMANAGER_FILE", secretFile(t, "http://one\r\nhttp://two,http://three\r\n"))
		t.Setenv("WEIR_NATS_TOKEN_FILE", "missing") // The command line wins, so this is not read.
		var command serveCommand
		_, err := serveParser(&command).Parse([]string{"--nats-token=given"})
		testenv.Must(t, err)
		if command.Access.Password != "a, b=" || command.Access.Token != "given" || len(command.Consumers.Alertmanager) != 3 {
			t.Errorf("from %q: %+v and %q", text, command.Access, command.Consumers.Alertmanager)
		}
	}
}

func TestAWrongSecretFileIsNamedAndNotShown(t *testing.T) {
	for cause, path := range map[string]string{
		"no such file":       filepath.Join(t.TempDir(), "missing"),
		"is empty":           secretFile(t, " \n"),
		"more than one line": secretFile(t, "hunter2\nhunter3\n"),
		"not UTF-8":          secretFile(t, "\xff\xfeh\x00"),
		"larger than":        secretFile(t, strings.Repeat("hunter2", 10_000)),
	} {
		t.Setenv("WEIR_NATS_PASSWORD_FILE", path)
		result := weir(t, "status")
		result.expect(t, exitError, "WEIR_NATS_PASSWORD_FILE", cause)
		if strings.Contains(result.err, "hunter") {
			t.Errorf("the error shows the secret: %s", result.err)
		}
	}
	t.Setenv("WEIR_NATS_PASSWORD", "other")
	weir(t, "status").expect(t, exitError, "both set")
}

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

func TestAFlagThatTakesOneValueIsNotGivenTwice(t *testing.T) {
	for line, want := range map[string]string{
		"serve --proxy 127.0.0.1:0 --upstream http://127.0.0.1:1 --proxy=127.0.0.1:0 --replicas 9": "--proxy takes one value, and is given twice",
		"policy explain x --user ada --user eva":                                                   "--user takes one value, and is given twice",
		"check x -n 0 --count 0":                                                                   "--count takes one value, and is given twice",
		"policy explain x --scope a --scopes b --attr a=1 --attr b=2 --json --json":                "",
	} {
		got := ""
		if err := execute(t.Context(), strings.Fields(line), terminal{io.Discard, io.Discard}); err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}
