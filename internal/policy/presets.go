package policy

import (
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

// rulesOfSimpleLimit names the rules whose limits follow [SimpleLimitVariable].
var rulesOfSimpleLimit = []string{"per-minute", "gateway.unverified"}

func simpleLimitSetting() string { return strings.TrimSpace(os.Getenv(SimpleLimitVariable)) }

// Preset returns the commented YAML of a built-in policy.
func Preset(name string) ([]byte, error) {
	name, err := oneOf(Platform, Simple, Bench)(name)
	if err != nil {
		return nil, err
	}
	text, err := presets.ReadFile("presets/" + name + ".yaml")
	setting := simpleLimitSetting()
	if err != nil || name != Simple || setting == "" {
		return text, err
	}
	limit, err := strconv.ParseInt(setting, 10, 64)
	if err != nil || limit > MaxLimit {
		return nil, fmt.Errorf("%s is %q, which is not a whole number up to 10^12", SimpleLimitVariable, setting)
	}
	// The guard on addresses grows with the limit, so that it never holds one API key below its own.
	perCaller := fmt.Sprintf("limit: %d/minute", limit)
	perAddress := fmt.Sprintf("limit: %d/minute", min(max(600, 10*limit), MaxLimit))
	if limit <= 0 {
		perCaller, perAddress = "disabled: true", "disabled: true"
	}
	return []byte(strings.NewReplacer("limit: 60/minute", perCaller, "limit: 600/minute", perAddress).Replace(string(text))), nil
}
