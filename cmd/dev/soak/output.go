package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/checker"
	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

const maxViolationsShown = 10

func violated(results []checker.Result) bool {
	return slices.ContainsFunc(results, func(result checker.Result) bool { return len(result.Violations) > 0 })
}

func printResults(results []checker.Result) {
	for _, result := range results {
		verdict := "ok"
		if len(result.Violations) > 0 {
			verdict = "FAIL"
		}
		var figures []string
		for _, figure := range result.Figures {
			figures = append(figures, fmt.Sprint(figure.Count, " ", figure.Of))
		}
		fmt.Printf("  %-4s %-10s %s\n", verdict, result.Property, strings.Join(figures, ", "))
		for i, violation := range result.Violations {
			if i == maxViolationsShown {
				fmt.Printf("         and %d more\n", len(result.Violations)-i)
				break
			}
			fmt.Println("        ", violation)
		}
	}
}

func printFaults(faults []history.Fault) {
	for _, fault := range faults {
		fmt.Printf("  %-6s %-9s from %v to %v\n", fault.Kind, fault.Part, fault.From.Round(time.Millisecond), fault.To.Round(time.Millisecond))
	}
}

// addFigures adds one seed's results to those of the seeds before it.
func addFigures(total, results []checker.Result) []checker.Result {
	if total == nil {
		return results
	}
	for i, result := range results {
		total[i].Violations = append(total[i].Violations, result.Violations...)
		for j, figure := range result.Figures {
			total[i].Figures[j].Count += figure.Count
		}
	}
	return total
}
