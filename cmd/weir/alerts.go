package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
)

type alertsCommands struct {
	List      alertsListCommand      `cmd:"" default:"withargs" help:"List what is firing, and the silences."`
	Silence   alertsSilenceCommand   `cmd:"" help:"Keep an alert from paging for a time."`
	Unsilence alertsUnsilenceCommand `cmd:"" help:"End a silence."`
	Test      alertsTestCommand      `cmd:"" help:"Send a test page to every on-call target. Exits 2 unless they take it."`
}

type alertsListCommand struct {
	remote `embed:""`
}

func (c *alertsListCommand) Run(ctx context.Context, term terminal) error {
	status, err := ask(ctx, &c.remote, admin.ShowAlerts, struct{}{})
	if err != nil {
		return err
	}
	return c.print(term, status, func() {
		if len(status.Firing) == 0 {
			fmt.Fprintln(term.out, "Nothing is firing.")
		}
		for _, alert := range status.Firing {
			fmt.Fprintf(term.out, "%s  %s  %s  since %s%s\n  %s\n", alert.Severity, alert.Name, quoteIfAmbiguous(alert.Subject),
				alert.Since.Format(time.RFC3339), heldNote(&alert), harmless(alert.Summary))
		}
		if omitted := status.FiringTotal - len(status.Firing); omitted > 0 {
			fmt.Fprintf(term.out, "… and %d more.\n", omitted)
		}
		if status.CatchingUp {
			fmt.Fprintln(term.out, "Events are still being read, so more may fire.")
		}
		for _, silence := range status.Silences {
			fmt.Fprintln(term.out, "Silenced:", describeSilence(silence))
		}
	})
}

// heldNote says why on-call was not paged for an alert, and is empty if they were.
func heldNote(alert *admin.Alert) string {
	switch {
	case !alert.SilencedUntil.IsZero():
		return "  (silenced)"
	case alert.Held != "":
		return "  (" + alert.Held + ")"
	}
	return ""
}

func describeSilence(s admin.Silence) string {
	text := s.Alert
	if s.Subject != "" {
		text += " for " + quoteIfAmbiguous(s.Subject)
	}
	text += " until " + s.Until.Format(time.RFC3339)
	if s.By != "" {
		text += ", by " + quoteIfAmbiguous(s.By)
	}
	if s.Reason != "" {
		text += ": " + harmless(s.Reason)
	}
	return text
}

// silenceArguments is what the silence and unsilence commands have in common.
type silenceArguments struct {
	Alert    string `arg:"" help:"An alert's name, such as token_hits."`
	Subject  string `arg:"" optional:"" help:"One of its subjects, as the list shows it. The default is all of them."`
	operator `embed:""`
}

// send makes the request, and prints the silence after the words in done.
func (s *silenceArguments) send(ctx context.Context, term terminal, done string, act admin.Request[admin.SilenceRequest, admin.Silence], length string) error {
	request := admin.SilenceRequest{Alert: s.Alert, Subject: s.Subject, For: length, By: s.name(), Reason: s.Reason}
	silence, err := ask(ctx, &s.remote, act, request)
	if err != nil {
		return err
	}
	return s.print(term, silence, func() { fmt.Fprintln(term.out, done, describeSilence(silence)) })
}

type alertsSilenceCommand struct {
	silenceArguments `embed:""`

	For string `default:"1h" help:"How long it lasts."`
}

func (c *alertsSilenceCommand) Run(ctx context.Context, term terminal) error {
	return c.send(ctx, term, "Silenced:", admin.SilenceAlert, c.For)
}

type alertsUnsilenceCommand struct {
	silenceArguments `embed:""`
}

func (c *alertsUnsilenceCommand) Run(ctx context.Context, term terminal) error {
	return c.send(ctx, term, "Removed the silence of", admin.UnsilenceAlert, "")
}

type alertsTestCommand struct {
	operator `embed:""`

	Severity string `default:"critical" help:"low, medium, high or critical."`
}

func (c *alertsTestCommand) Run(ctx context.Context, term terminal) error {
	request := admin.TestPageRequest{Severity: c.Severity, By: c.name(), Reason: c.Reason}
	result, err := ask(ctx, &c.remote, admin.SendTestPage, request)
	if err != nil {
		return err
	}
	err = c.print(term, result, func() {
		fmt.Fprintf(term.out, "Sent a %s test page. It resolves in a minute.\n", result.Alert.Severity)
		rows := [][]string{{"TARGET", "OUTCOME"}}
		for _, delivery := range result.Targets {
			rows = append(rows, []string{delivery.Target, delivery.Outcome, delivery.Error})
		}
		if len(result.Targets) == 0 {
			rows = [][]string{{"No on-call target is set, so it reached only the log and NATS. See `weir serve --help`."}}
		}
		term.table(rows)
	})
	if slices.ContainsFunc(result.Targets, func(d admin.PageDelivery) bool {
		return d.Outcome != admin.PageDelivered && d.Outcome != admin.PageSkipped
	}) {
		return errors.New("the page has not reached every target")
	}
	return err
}
