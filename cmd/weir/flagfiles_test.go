package main

import (
	"fmt"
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
