package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/goccy/go-yaml"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/gateway"
	"github.com/weir/weir/subjects"
)

type policyCommands struct {
	Check   policyCheckCommand   `cmd:"" help:"Validate a policy file. Exits 1 if it has faults."`
	Show    policyShowCommand    `cmd:"" help:"Print a preset, a file with its preset merged in, or the policy in force."`
	Explain policyExplainCommand `cmd:"" help:"Say which rules apply to a check, and why the others do not."`
	Import  policyImportCommands `cmd:"" help:"Convert the configuration of another rate limiter into a policy."`
}

type policyCheckCommand struct {
	File   string   `arg:"" help:"Policy file."`
	Doors  []string `placeholder:"DOOR" help:"Name the rules that never count at these doors: nats, api, proxy, auth or envoy. The default is the file's doors, or else proxy if it has a gateway section."`
	All    bool     `help:"Also say why each of the preset's rules never counts."`
	output `embed:""`
}

// policyReport is what `weir policy check` finds.
type policyReport struct {
	Valid           bool              `json:"valid"`
	Rules           int               `json:"rules"`
	Faults          []policy.Fault    `json:"faults"`
	Warnings        []policy.Fault    `json:"warnings"`
	IdlePresetRules []policy.IdleRule `json:"idle_preset_rules,omitempty"`
	where           string
}

func (c *policyCheckCommand) Run(term terminal) error {
	report, err := c.check()
	if err != nil {
		return err
	}
	if err = c.print(term, report, func() { c.printReport(term, &report) }); err == nil && !report.Valid {
		return errRefused
	}
	return err
}

func (c *policyCheckCommand) check() (policyReport, error) {
	report := policyReport{Faults: []policy.Fault{}, Warnings: []policy.Fault{}}
	var setup policy.Setup
	for _, name := range c.Doors {
		door, err := policy.DoorNamed(name)
		if err != nil {
			return report, fmt.Errorf("--doors: %w", err)
		}
		setup.Doors = append(setup.Doors, door)
	}
	text, err := os.ReadFile(c.File)
	if err != nil {
		return report, err
	}
	parsed, err := policy.Parse(text)
	if faults, wrong := errors.AsType[policy.Faults](err); wrong {
		report.Faults = faults
		return report, nil
	}
	if len(setup.Doors) == 0 {
		setup.Doors = parsed.Doors
	}
	if len(setup.Doors) == 0 && parsed.SetsUpGateway() {
		setup.Doors = []*policy.Door{policy.Proxy} // It can do all that forward auth can.
	}
	review := parsed.Review(setup)
	report.Valid, report.Rules, report.IdlePresetRules, report.where = true, len(parsed.Rules), review.IdlePresetRules, review.Where
	report.Warnings = append(report.Warnings, review.Warnings...)
	return report, nil
}

func (c *policyCheckCommand) printReport(term terminal, report *policyReport) {
	for _, fault := range report.Faults {
		fmt.Fprintf(term.out, "%s:%d: %s\n", c.File, fault.Line, harmless(fault.Message))
	}
	for _, warning := range report.Warnings {
		fmt.Fprintf(term.out, "%s:%d: warning: %s\n", c.File, warning.Line, harmless(warning.Message))
	}
	switch idle := report.IdlePresetRules; {
	case c.All:
		for _, rule := range idle {
			fmt.Fprintf(term.out, "%s: note: the preset's rule %s never counts through %s: %s\n", c.File, rule.Rule, report.where, rule.Why)
		}
	case len(idle) > 0:
		fmt.Fprintf(term.out, "%s: note: some of the preset's rules (%d) never count through %s; --all says which and why\n", c.File, len(idle), report.where)
	}
	if report.Valid {
		fmt.Fprintf(term.out, "%s is valid (rules: %d)\n", c.File, report.Rules)
	}
}

// policyChoice holds the flags that pick a policy.
type policyChoice struct {
	Policy string `placeholder:"FILE" help:"Policy file."`
	Preset string `placeholder:"NAME" help:"Built-in policy: platform (the default), simple or bench."`
	Live   bool   `help:"Ask the running service."`
	remote `embed:""`
}

func (c *policyChoice) load() (text []byte, parsed *policy.Policy, err error) {
	switch {
	case c.Policy != "" && c.Preset != "":
		err = errors.New("--policy and --preset do not go together")
	case c.Policy != "":
		text, err = os.ReadFile(c.Policy)
	default:
		text, err = policy.Preset(cmp.Or(c.Preset, policy.Platform))
	}
	if err != nil {
		return nil, nil, err
	}
	if parsed, err = policy.Parse(text); err != nil {
		return nil, nil, fmt.Errorf("%s is not a valid policy:\n%w", c.Policy, err)
	}
	return text, parsed, nil
}

type policyShowCommand struct {
	File         string `arg:"" optional:"" help:"Policy file, as with --policy."`
	policyChoice `embed:""`
}

func (c *policyShowCommand) Run(ctx context.Context, term terminal) error {
	if c.File != "" && c.Live {
		return errors.New("a file and --live do not go together")
	}
	c.Policy = cmp.Or(c.File, c.Policy)
	text, document, err := c.document(ctx, term)
	if err != nil {
		return err
	}
	// A preset is shown as it was written, with its comments. Any other policy is written out in full.
	if isPreset := !c.Live && c.Policy == ""; !isPreset && !c.JSON {
		document.ShowDollars()
		if text, err = yaml.MarshalWithOptions(document, yaml.IndentSequence(true)); err != nil {
			return err
		}
	}
	return c.print(term, document, func() { fmt.Fprintf(term.out, "%s", text) })
}

// document returns the chosen policy, and the text that it was read from unless it is the live one.
func (c *policyShowCommand) document(ctx context.Context, term terminal) (text []byte, document policy.Document, err error) {
	if c.Live {
		live, err := ask(ctx, &c.remote, admin.ShowPolicy, admin.PolicyRequest{})
		warnOfOtherPolicies(term, live.Source)
		return nil, live.Document, err
	}
	text, parsed, err := c.load()
	if err != nil {
		return nil, document, err
	}
	return text, parsed.Document(), nil
}

func warnOfOtherPolicies(term terminal, source admin.Source) {
	if warning := source.Warning(); warning != "" {
		fmt.Fprintln(term.err, "weir:", harmless(warning))
	}
}

type policyExplainCommand struct {
	checkFlags   `embed:""`
	policyChoice `embed:""`

	Lease bool `help:"Explain a lease instead of a check."`
}

func (c *policyExplainCommand) Run(ctx context.Context, term terminal) error {
	explained, err := c.explain(ctx)
	if err != nil {
		return err
	}
	warnOfOtherPolicies(term, explained.Source)
	return c.print(term, explained, func() { printExplanation(term, explained) })
}

func (c *policyExplainCommand) explain(ctx context.Context) (explained admin.Explained, err error) {
	if c.Live {
		c.Caller.APIKey = c.keyIDs(ctx, c.Caller.APIKey)[0]
		text, _ := json.Marshal(c.check()) // Text and numbers always encode.
		return ask(ctx, &c.remote, admin.ExplainCheck, admin.Explain{Check: text, Lease: c.Lease})
	}
	_, parsed, err := c.load()
	if err != nil {
		return explained, err
	}
	if digest := check.KeyDigest(c.Caller.APIKey); slices.Contains(parsed.CredentialValues(), digest) {
		c.Caller.APIKey = digest // The policy names the key as the gateway sends it.
	}
	text, _ := json.Marshal(c.check())
	request, err := check.Parse(text)
	if err == nil {
		explained.Explanation, err = parsed.Explain(request, c.Lease, new(overrides.Set), time.Now())
	}
	return explained, err
}

func printExplanation(term terminal, e admin.Explained) {
	var applying, others [][]string
	for _, rule := range e.Rules {
		switch {
		case !rule.Applies:
			others = append(others, []string{"", rule.Rule, rule.Why})
		case rule.Limit == "": // The rule forbids the check.
			applying = append(applying, []string{"", rule.Rule, rule.Why})
		default:
			how := string(rule.Algorithm)
			if rule.Unit == subjects.MicroUSD {
				how += ", this call costs " + subjects.Dollars(rule.Amount)
			} else if rule.Unit != "" {
				how += ", in " + rule.Unit
			}
			if rule.Shadow {
				how += ", shadow"
			}
			if rule.Note != "" {
				how += "; " + rule.Note
			}
			applying = append(applying, []string{"", rule.Rule, rule.Limit, "per [" + strings.Join(rule.Per, ", ") + "]", how})
		}
	}
	if len(applying) == 0 {
		applying = [][]string{{"", "none"}}
	}
	fmt.Fprintf(term.out, "Rules that apply, at tier %s:\n", e.Tier)
	term.table(applying)
	if len(others) > 0 {
		fmt.Fprintln(term.out, "\nRules that do not:")
		term.table(others)
	}
	if e.Decision != nil {
		fmt.Fprint(term.out, "\nRight now: ")
		printDecision(term, e.Decision)
	}
}

type policyImportCommands struct {
	Envoy importEnvoyCommand `cmd:"" help:"Print the policy that does what these files of Envoy's rate-limit service do."`
}

type importEnvoyCommand struct {
	Files []string `arg:"" name:"file" help:"Configuration files. Those with the same domain are merged."`
}

// Run prints the notes on standard error as well, so that they are seen when the policy goes to a file.
func (c *importEnvoyCommand) Run(term terminal) error {
	var files []gateway.EnvoyFile
	for _, name := range c.Files {
		text, err := os.ReadFile(name)
		if err != nil {
			return err
		}
		files = append(files, gateway.EnvoyFile{Name: name, Text: text})
	}
	imported, notes, err := gateway.ImportEnvoy(files)
	if err != nil {
		return err
	}
	for _, note := range notes {
		fmt.Fprintln(term.err, harmless(note.String()))
	}
	_, err = term.out.Write(imported)
	return err
}
