package admin

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

func TestACallersTextIsOneArgumentOfTheSuggestedCommand(t *testing.T) {
	bash := testenv.Program(t, "bash")
	for _, text := range []string{"ada", "Žilina", "a b", "it's", "$(echo x)", "`echo x`", "a;b", "*", "~", "!!", `a\`, "a\nb", "\u202e", `"`, "#"} {
		word := shellWord(text)
		printed, err := exec.Command(bash, "-c", "printf '[%s]' "+word).Output()
		if err != nil || string(printed) != "["+text+"]" || strings.Contains(word, "\n") {
			t.Errorf("%q became %s, which a shell reads as %q (%v)", text, word, printed, err)
		}
	}
}
