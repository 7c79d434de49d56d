package policy

import (
	"bytes"
	"embed"
	"fmt"
	"os"
	"strconv"
	"strings"
)

//go:embed presets/*.yaml
var presets embed.FS

// The presets.
const (
	Platform = "platform"
	Simple   = "simple"
	Bench    = "bench"
)

// SimpleLimitVariable is the environment variable that sets the limit of the [Simple] preset.
const SimpleLimitVariable = "RATE_LIMIT_PER_MINUTE"

// Preset returns the commented YAML of a built-in policy.
func Preset(name string) ([]byte, error) {
	name, err := oneOf(Platform, Simple, Bench)(name)
	if err != nil {
		return nil, err
	}
	text, err := presets.ReadFile("presets/" + name + ".yaml")
	setting := strings.TrimSpace(os.Getenv(SimpleLimitVariable))
	if err != nil || name != Simple || setting == "" {
		return text, err
	}
	limit, err := strconv.ParseInt(setting, 10, 64)
	if err != nil || limit > MaxLimit {
		return nil, fmt.Errorf("%s is %q, which is not a whole number up to 10^12", SimpleLimitVariable, setting)
	}
	line := fmt.Sprintf("limit: %d/minute", limit)
	if limit <= 0 {
		line = "disabled: true"
	}
	return bytes.Replace(text, []byte("limit: 60/minute"), []byte(line), 1), nil
}
