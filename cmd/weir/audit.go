package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

type consumerCommands struct {
	Audit  auditCommand   `cmd:"" help:"Search or follow the audit log."`
	Alerts alertsCommands `cmd:"" help:"List what is firing, silence an alert, or send a test page."`
}

type auditCommand struct {
	remote `embed:""`

	Tenant    string `help:"Only this tenant."`
	Person    string `aliases:"user" help:"Only this user."`
	APIKey    string `xor:"principal" name:"api-key" help:"Only this API key, as the customer has it."`
	Principal string `xor:"principal" help:"Only this principal, as alerts show it: user:ID, token:FINGERPRINT or api_key:FINGERPRINT. An address or account:NAME finds operators' acts on it."`
	Rule      string `help:"Only this rule."`
	Action    string `help:"Only rate_limited, shadow_limited, blocked, bypassed, agent_call, admin, cooldown or shadow_cooldown."`
	Since     string `placeholder:"TIME" help:"A time ago such as 2h, or a moment such as 2027-01-04 09:30 (UTC). The default is a day back, or a minute with --follow."`
	Until     string `xor:"until" placeholder:"TIME" help:"The same. The default is now."`
	Summary   bool   `xor:"summary" help:"Print totals by rule, tenant and principal, instead of the records."`
	Follow    bool   `xor:"until,source,summary" short:"f" help:"Keep printing records as they happen."`
	Files     string `xor:"source" type:"existingdir" placeholder:"DIR" help:"Read this folder of audit files, with no service running."`
}

func (c *auditCommand) Run(ctx context.Context, term terminal) error {
	query, err := c.query(time.Now())
	if err != nil {
		return err
	}
	if c.Files != "" {
		return c.list(ctx, term, query, admin.SearchAudit.PagesFrom(ctx, query, auditlog.Folder(c.Files).Search))
	}
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	if !c.Follow {
		return c.list(ctx, term, query, admin.SearchAudit.Pages(ctx, admin.Over(nc), query))
	}
	return c.follow(ctx, term, query, streams.New(nc, c.Access.Domain, streams.Budget{}))
}

func (c *auditCommand) query(now time.Time) (query auditlog.Query, err error) {
	query = auditlog.Query{Tenant: c.Tenant, Person: c.Person, Action: c.Action, Rule: c.Rule, Principal: c.Principal}
	if c.APIKey != "" {
		query.Principal = check.APIKey + ":" + check.KeyDigest(c.APIKey)
	}
	if query.Until, err = parseMoment(c.Until, now); err != nil {
		return query, fmt.Errorf("--until: %w", err)
	}
	if query.Since, err = parseMoment(c.Since, now); err != nil {
		return query, fmt.Errorf("--since: %w", err)
	}
	defaultRange := auditlog.Day
	if c.Follow {
		defaultRange = time.Minute
	}
	if query.Since.IsZero() {
		query.Since = cmp.Or(query.Until, now).Add(-defaultRange)
	}
	err = query.Validate()
	return query, err
}

// parseMoment reads a time ago, or a date that may have a time and a zone. Empty text gives the zero time.
func parseMoment(text string, now time.Time) (time.Time, error) {
	text = strings.ToUpper(strings.TrimSpace(text))
	if text == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if moment, err := time.Parse(layout, strings.Replace(text, " ", "T", 1)); err == nil {
			return moment, nil
		}
	}
	ago, err := policy.ParseDuration(strings.TrimSuffix(text, " AGO"))
	if err != nil {
		return now, errors.New("must be a time ago such as 2h, up to 366 days, or a moment such as 2027-01-04 09:30")
	}
	return now.Add(-ago), nil
}

// list prints each page as it comes, so a log of any length takes little memory.
func (c *auditCommand) list(ctx context.Context, term terminal, query auditlog.Query, pages iter.Seq2[auditlog.Page, error]) error {
	found := 0
	var totals auditlog.Summarizer
	for page, err := range pages {
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		for i := range page.Records {
			if c.Summary {
				totals.Add(&page.Records[i])
			} else if err := c.show(term, &page.Records[i]); err != nil {
				return err
			}
		}
		found += len(page.Records)
	}
	if found == 0 && !c.JSON {
		fmt.Fprintf(term.out, "No records since %s. --since looks further back.\n", query.Since.UTC().Format(time.RFC3339))
	} else if c.Summary {
		summary := totals.Summary()
		return c.print(term, summary, func() { printAuditSummary(term, summary) })
	}
	return nil
}

// maxSummaryLines is how many totals of each kind are printed as text.
const maxSummaryLines = 20

func printAuditSummary(term terminal, summary auditlog.Summary) {
	var rows [][]string
	addSection := func(heading string, totals []auditlog.Total) {
		rows = append(rows, []string{heading, "ACTION", "COUNT"})
		for _, total := range totals[:min(len(totals), maxSummaryLines)] {
			name := cmp.Or(quoteIfAmbiguous(total.Name), "(none given)")
			if total.Others {
				name = "(all others)"
			}
			rows = append(rows, []string{name, total.Action, strconv.FormatInt(total.Count, 10)})
		}
		if more := len(totals) - maxSummaryLines; more > 0 {
			rows = append(rows, []string{fmt.Sprintf("… and %d more, which --json lists.", more)})
		}
		rows = append(rows, nil)
	}
	addSection("RULE", summary.Rules)
	addSection("TENANT", summary.Tenants)
	addSection("PRINCIPAL", summary.Principals)
	term.table(append(rows, []string{fmt.Sprint(summary.Count, " in all.")}))
}

// follow reads the events that the records are made of, so it works with files and with MongoDB.
func (c *auditCommand) follow(ctx context.Context, term terminal, query auditlog.Query, js jetstream.JetStream) error {
	if _, err := js.Stream(ctx, events.StreamName); err != nil {
		return fmt.Errorf("%s cannot be read; is Weir running on this NATS? %w", events.StreamName, cmp.Or(js.Conn().LastError(), err))
	}
	warnings := zapcore.NewCore(zapcore.NewConsoleEncoder(zapcore.EncoderConfig{MessageKey: "message"}), zapcore.AddSync(term.err), zap.WarnLevel)
	stream := feed.Feed{JS: js, Stream: events.Stream(1), Logger: zap.New(warnings), Progress: new(feed.Progress)}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var printErr error
	err := stream.Follow(ctx, feed.Position{Stored: query.Since.Add(-time.Nanosecond)}, func(_ context.Context, batch []feed.Message) error {
		for _, msg := range batch {
			if !auditlog.Audited(msg.Subject()) {
				continue
			}
			if record, err := auditlog.Parse(msg.Subject(), msg.Data()); err == nil && query.Matches(&record) {
				printErr = c.show(term, &record)
				if printErr != nil {
					stop() // Otherwise the feed would offer the batch again.
					return printErr
				}
			}
		}
		return nil
	})
	return cmp.Or(printErr, err)
}

func (c *auditCommand) show(term terminal, r *auditlog.Record) error {
	return c.print(term, r, func() {
		line := fmt.Sprintf("%s  %-14s %5s  %s", r.Timestamp.UTC().Format(time.RFC3339), r.Action, fmt.Sprint("×", r.Count), quoteIfAmbiguous(r.Resource))
		principal := r.Principal
		if principal == check.User+":"+r.PersonID {
			principal = "" // It would only repeat the person.
		}
		for _, field := range [][2]string{
			{"person", r.PersonID}, {"tenant", r.TenantID}, {"rule", r.Rule},
			{"intent", r.Intent}, {"status", r.Status}, {"detail", r.Detail}, {"by", r.By}, {"reason", r.Reason},
			{"principal", principal}, {"key", r.KeyName}, {"address", r.AddressFingerprint}, {"account", r.AccountFingerprint},
		} {
			if field[1] != "" {
				line += " " + field[0] + "=" + quoteIfAmbiguous(field[1])
			}
		}
		if r.Folded {
			line += " folded=true"
		}
		fmt.Fprintln(term.out, line)
	})
}

// quoteIfAmbiguous quotes a caller's text if it could pass for another field.
func quoteIfAmbiguous(text string) string {
	if strings.ContainsAny(text, ` ="`) {
		return strconv.Quote(text)
	}
	return harmless(text)
}
